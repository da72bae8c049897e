// Draws tokens from rows of logits by inverting the distribution function: first a block of tokens, then one in it.
#include <math.h>

#include "vectors.h"

#define BLOCK 256

typedef struct {
    const float *logits;
    int64_t vocab;
    float temperature, largest;
} Row;

// The logits from `token` on. Those after the last are minus infinity.
INLINE floats logits_at(Row row, int64_t token) {
    if (token + LANES <= row.vocab) return AT(row.logits + token);
    floats logits = (floats){0} - INFINITY;
    for (int lane = 0; token + lane < row.vocab; lane++) logits[lane] = row.logits[token + lane];
    return logits;
}

INLINE floats weights_at(Row row, int64_t token) {
    return exponential((logits_at(row, token) - row.largest) / row.temperature);
}

// NaN if any logit is.
static float largest_logit(Row row) {
    floats tops = (floats){0} - INFINITY;
    for (int64_t token = 0; token < row.vocab; token += LANES) {
        floats logits = logits_at(row, token);
        tops = where((logits > tops) | (logits != logits), logits, tops);
    }
    float largest = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) largest = tops[lane] > largest || isnan(tops[lane]) ? tops[lane] : largest;
    return largest;
}

static float block_weight(Row row, int64_t first) {
    floats sums = {0};
    float sum = 0;
    for (int64_t token = first; token < MIN(first + BLOCK, row.vocab); token += LANES) sums += weights_at(row, token);
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

static double total_of(const float *weights, int64_t count) {
    double total = 0;
    for (int64_t n = 0; n < count; n++) total += weights[n];
    return total;
}

// The place that a draw in [0, 1) falls in, which never has a weight of 0. The draw becomes how far into it it fell.
static int64_t invert(const float *weights, int64_t count, double *draw) {
    double wanted = MIN(*draw, 1 - 0x1p-50) * total_of(weights, count), below = 0;
    int64_t place = 0;
    while (place < count - 1 && below + weights[place] <= wanted) below += weights[place++];
    *draw = (wanted - below) / weights[place];
    return place;
}

static int64_t drawn_token(Row row, const float *block_weights, int64_t blocks, double draw) {
    int64_t first = BLOCK * invert(block_weights, blocks, &draw);
    float weights[BLOCK];
    for (int n = 0; n < BLOCK; n += LANES) AT(weights + n) = weights_at(row, first + n);
    return first + invert(weights, BLOCK, &draw);
}

static int64_t likeliest_token(Row row) {
    int64_t token = 0;
    while (row.logits[token] != row.largest) token++;
    return token;
}

// Draw n is from the row `sources[n]`. At temperature 0 it takes the likeliest token, with its log-probability at 1.
// A row whose largest logit is not finite gives the token 0, and NaN.
int run(const float *logits, int64_t rows, int64_t vocab, const float *temperatures, const double *draws,
        const int64_t *sources, int64_t count, int64_t *tokens, float *logprobs, int64_t threads) {
    int64_t blocks = (vocab + BLOCK - 1) / BLOCK;
#pragma omp parallel for num_threads(threads) schedule(static) if (rows > 1 && rows * vocab > 1 << 16)
    for (int64_t number = 0; number < rows; number++) {
        int is_greedy = temperatures[number] == 0;
        Row row = {logits + number * vocab, vocab, is_greedy ? 1 : temperatures[number]};
        row.largest = largest_logit(row);
        float block_weights[blocks];
        for (int64_t block = 0; block < blocks; block++) block_weights[block] = block_weight(row, block * BLOCK);
        float normaliser = log(total_of(block_weights, blocks));
        for (int64_t n = 0; n < count; n++) {
            if (sources[n] != number) continue;
            if (!isfinite(row.largest)) {
                tokens[n] = 0, logprobs[n] = NAN;
                continue;
            }
            tokens[n] = is_greedy ? likeliest_token(row) : drawn_token(row, block_weights, blocks, draws[n]);
            logprobs[n] = (row.logits[tokens[n]] - row.largest) / row.temperature - normaliser;
        }
    }
    return 0;
}
