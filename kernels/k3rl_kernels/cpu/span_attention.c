// Attention in which each key is seen by one span of consecutive queries, forward and backward.
// Constants: GROUP query heads share a key head, and all are WIDTH wide, a multiple of 32.
//
// A tile of queries has a lane for each, and meets only the keys that one of them sees, a chunk at a time.
// Query n of a key head is head n % GROUP of token n / GROUP.
#include <math.h>

#include "vectors.h"

#define NONE -1e30f
#define TILE (2 * LANES)
#define CHUNK 64
#define ROWS (LANES / 2)  // of a product that are computed together
#define BOTH(half) UNROLL for (int half = 0; half < 2; half++)

typedef float Columns[WIDTH][TILE];  // a column for each query of a tile
typedef float Logits[CHUNK][TILE];

typedef struct {
    int64_t first, end;  // the first token that sees a key, and the one after the last
} Span;

typedef struct {
    const float *q, *k, *v;
    const Span *spans, *hulls;  // of each key, and around each CHUNK keys' spans
    float *out, *normalisers;
    const float *d_out;
    float *d_q, *d_keys_and_values;
    int64_t keys, heads, key_stride, value_stride;
    float scale;
} Problem;

typedef struct {
    int64_t head, first, count;
} Tile;

typedef struct {
    int count, padded;
    int64_t rows[CHUNK];
    float keys[CHUNK][WIDTH], values[CHUNK][WIDTH];
} Chunk;

// out [rows, columns] (+)= a b, for a [rows, depth] with the given strides and b [depth, columns].
INLINE void multiply(float *out, int adds, const float *a, int row_stride, int step, const float *b, int rows, int depth,
                     int columns) {
    for (int row = 0; row < rows; row += ROWS)
        for (int column = 0; column < columns; column += TILE) {
#define PLACE(r, half) AT(out + (row + r) * columns + column + half * LANES)
            floats sums[ROWS][2];
            UNROLL for (int r = 0; r < ROWS; r++) BOTH(half) sums[r][half] = adds ? PLACE(r, half) : (floats){0};
            for (int t = 0; t < depth; t++) {
                floats both[] = {AT(b + t * columns + column), AT(b + t * columns + column + LANES)};
                BOTH(half) IN_REGISTER(both[half]);
                UNROLL for (int r = 0; r < ROWS; r++)
                    BOTH(half) sums[r][half] += a[(row + r) * row_stride + t * step] * both[half];
            }
            UNROLL for (int r = 0; r < ROWS; r++) BOTH(half) PLACE(r, half) = sums[r][half];
        }
}

// The place of a tile's nth query among all tokens' heads.
INLINE int64_t place(const Problem *p, Tile tile, int n) {
    return ((tile.first + n) / GROUP * p->heads + tile.head) * GROUP + (tile.first + n) % GROUP;
}

static void read_tile(const Problem *p, Tile tile, const float *x, float factor, float rows[TILE][WIDTH], Columns columns) {
    for (int n = 0; n < TILE; n++) {
        const float *from = x + place(p, tile, MIN(n, tile.count - 1)) * WIDTH;
        for (int d = 0; d < WIDTH; d++) rows[n][d] = n < tile.count ? from[d] * factor : 0;
    }
    for (int n = 0; n < TILE; n += LANES)
        for (int d = 0; d < WIDTH; d += LANES) transpose_square(&columns[d][n], TILE, &rows[n][d], WIDTH);
}

static void write_tile(const Problem *p, Tile tile, float *x, const float *factors, Columns columns) {
    float rows[TILE][WIDTH];
    for (int n = 0; n < TILE; n += LANES)
        for (int d = 0; d < WIDTH; d += LANES) transpose_square(&rows[n][d], WIDTH, &columns[d][n], TILE);
    for (int n = 0; n < tile.count; n++) {
        float *to = x + place(p, tile, n) * WIDTH;
        for (int d = 0; d < WIDTH; d++) to[d] = rows[n][d] * factors[n];
    }
}

INLINE int overlaps(Span span, Tile tile) {
    return span.first * GROUP < tile.first + tile.count && span.end * GROUP > tile.first;
}

// Takes the next keys that the tile sees, from `*next` on. Returns whether there were any.
static int read_chunk(const Problem *p, Tile tile, int64_t *next, Chunk *chunk) {
    int count = 0;
    for (int64_t key = *next; key < p->keys && count < CHUNK; *next = ++key) {
        if (!overlaps(p->hulls[key / CHUNK], tile)) key |= CHUNK - 1;
        if (key >= p->keys || !overlaps(p->spans[key], tile)) continue;
        memcpy(chunk->keys[count], p->k + key * p->key_stride, sizeof chunk->keys[0]);
        memcpy(chunk->values[count], p->v + key * p->value_stride, sizeof chunk->values[0]);
        chunk->rows[count++] = key;
    }
    chunk->count = count;
    for (; count % ROWS; count++) {
        memset(chunk->keys[count], 0, sizeof chunk->keys[0]);
        memset(chunk->values[count], 0, sizeof chunk->values[0]);
    }
    chunk->padded = count;
    return count > 0;
}

static void masked_logits(const Problem *p, Tile tile, const Chunk *chunk, Columns queries, Logits logits) {
    multiply(*logits, 0, *chunk->keys, WIDTH, 1, *queries, chunk->padded, WIDTH, TILE);
    for (int t = 0; t < chunk->count; t++) {
        Span span = p->spans[chunk->rows[t]];
        int32_t first = span.first * GROUP - tile.first, end = span.end * GROUP - tile.first;
        if (first <= 0 && end >= TILE) continue;
        BOTH(half) {
            ints lanes = (ints){FROM(0, 1)} + half * LANES;
            float *own = logits[t] + half * LANES;
            AT(own) = where((lanes >= first) & (lanes < end), AT(own), (floats){0} + NONE);
        }
    }
}

static void forward(const Problem *p, Tile tile) {
    float rows[TILE][WIDTH], largest[TILE], totals[TILE] = {0};
    Columns queries, sums = {0};
    Logits weights;
    Chunk chunk;
    read_tile(p, tile, p->q, p->scale, rows, queries);
    for (int n = 0; n < TILE; n++) largest[n] = NONE / 2;  // above a masked logit, whose weight is then 0
    for (int64_t next = 0; read_chunk(p, tile, &next, &chunk);) {
        masked_logits(p, tile, &chunk, queries, weights);
        for (int n = 0; n < TILE; n += LANES) {
            floats top = AT(largest + n), total = {0};
            for (int t = 0; t < chunk.count; t++) top = where(AT(weights[t] + n) > top, AT(weights[t] + n), top);
            for (int t = 0; t < chunk.count; t++) total += AT(weights[t] + n) = exponential(AT(weights[t] + n) - top);
            floats kept = exponential(AT(largest + n) - top);
            for (int d = 0; d < WIDTH; d++) AT(sums[d] + n) *= kept;
            AT(totals + n) = AT(totals + n) * kept + total;
            AT(largest + n) = top;
        }
        multiply(*sums, 1, *chunk.values, 1, WIDTH, *weights, WIDTH, chunk.count, TILE);
    }
    for (int n = 0; n < tile.count; n++) {
        p->normalisers[place(p, tile, n)] = largest[n] + logf(totals[n]);
        totals[n] = 1 / totals[n];
    }
    write_tile(p, tile, p->out, totals, sums);
}

// Adds weights [keys, queries] times rows [queries, WIDTH] to each key's row of `to`, which are 2 WIDTH apart.
static void add_to_keys(float *to, const Chunk *chunk, Logits weights, float rows[TILE][WIDTH]) {
    float sums[CHUNK][WIDTH];
    multiply(*sums, 0, *weights, TILE, 1, *rows, chunk->padded, TILE, WIDTH);
    for (int t = 0; t < chunk->count; t++)
        for (int d = 0; d < WIDTH; d += LANES) AT(to + chunk->rows[t] * 2 * WIDTH + d) += AT(sums[t] + d);
}

static void backward(const Problem *p, Tile tile) {
    float query_rows[TILE][WIDTH], d_out_rows[TILE][WIDTH], normalisers[TILE], means[TILE] = {0}, scales[TILE];
    Columns queries, d_outs, d_queries = {0};
    Logits weights, d_logits;
    Chunk chunk;
    read_tile(p, tile, p->q, p->scale, query_rows, queries);
    read_tile(p, tile, p->d_out, 1, d_out_rows, d_outs);
    for (int n = 0; n < TILE; n += LANES) {
        floats products[LANES] = {0};
        for (int lane = 0; lane < LANES; lane++) {
            int64_t own = place(p, tile, MIN(n + lane, tile.count - 1));
            for (int d = 0; d < WIDTH; d += LANES)
                products[lane] += AT(d_out_rows[n + lane] + d) * AT(p->out + own * WIDTH + d);
            normalisers[n + lane] = n + lane < tile.count ? p->normalisers[own] : 0;
            scales[n + lane] = p->scale;
        }
        AT(means + n) = sums_of(products);
    }
    for (int64_t next = 0; read_chunk(p, tile, &next, &chunk);) {
        masked_logits(p, tile, &chunk, queries, weights);
        multiply(*d_logits, 0, *chunk.values, WIDTH, 1, *d_outs, chunk.padded, WIDTH, TILE);
        for (int t = 0; t < chunk.count; t++)
            for (int n = 0; n < TILE; n += LANES) {
                AT(weights[t] + n) = exponential(AT(weights[t] + n) - AT(normalisers + n));
                AT(d_logits[t] + n) = AT(weights[t] + n) * (AT(d_logits[t] + n) - AT(means + n));
            }
        multiply(*d_queries, 1, *chunk.keys, 1, WIDTH, *d_logits, WIDTH, chunk.count, TILE);
        add_to_keys(p->d_keys_and_values, &chunk, d_logits, query_rows);
        add_to_keys(p->d_keys_and_values + WIDTH, &chunk, weights, d_out_rows);
    }
    write_tile(p, tile, p->d_q, scales, d_queries);
}

// Backward if there is a `d_out`. A key head's tiles are dealt into `parts`, and each adds to its own
// `d_keys_and_values` [parts, heads, keys, 2 WIDTH], so that no sum's order depends on the threads' pace.
int run(const float *q, const float *k, const float *v, const Span *spans, float *out, float *normalisers,
        const float *d_out, float *d_q, float *d_keys_and_values, int64_t tokens, int64_t keys, int64_t heads,
        int64_t key_stride, int64_t key_head_stride, int64_t value_stride, int64_t value_head_stride, const float *scale,
        int64_t parts, int64_t threads) {
    Span *hulls = malloc((keys / CHUNK + 1) * sizeof(Span));
    if (!hulls) return 1;
    for (int64_t key = 0; key < keys; key++) {
        Span *hull = hulls + key / CHUNK, span = spans[key];
        *hull = key % CHUNK ? (Span){MIN(hull->first, span.first), MAX(hull->end, span.end)} : span;
    }
#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(2)
    for (int64_t part = 0; part < parts; part++)
        for (int64_t head = 0; head < heads; head++) {
            Problem own = {q, k + head * key_head_stride, v + head * value_head_stride, spans, hulls, out, normalisers,
                           d_out, d_q, d_out ? d_keys_and_values + (part * heads + head) * keys * 2 * WIDTH : NULL,
                           keys, heads, key_stride, value_stride, *scale};
            for (int64_t first = part * TILE; first < tokens * GROUP; first += parts * TILE)
                (d_out ? backward : forward)(&own, (Tile){head, first, MIN(TILE, tokens * GROUP - first)});
        }
    free(hulls);
    return 0;
}
