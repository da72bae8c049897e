// Kimi Delta Attention token by token, for heads whose state stays in the processor's first cache.
// Constants: KEY and VALUE, multiples of 16. For each token, a head's state S [KEY, VALUE] becomes
//
//     D = diag(e^g) S        error = v - D^T k        S = D + k (beta error)^T        out = S^T q
//
// The backward pass computes the states again, SPAN tokens at a time, so only the inputs are kept for it.
#include "vectors.h"

#define VECTORS (VALUE / LANES)
#define SPAN 32
#define EACH(n) UNROLL for (int n = 0; n < VECTORS; n++)

typedef floats Row[VECTORS];
typedef Row State[KEY];

// The inputs, or their gradients. Each has a row for every token and head, and `states` has one for every sequence.
typedef struct {
    float *q, *k, *v, *g, *beta;
    State *states;
} Tensors;

// What the backward pass needs of one token.
typedef struct {
    State decayed;
    Row error;
    float decay[KEY];
} Kept;

// Takes `state` past the token in row `at`. `out` and `kept` may be null.
INLINE void advance(const Tensors *x, int64_t at, State state, float *out, Kept *kept) {
    const float *q = x->q + at * KEY, *k = x->k + at * KEY;
    float decay[KEY];
    Row read = {0}, update, result = {0};
    for (int i = 0; i < KEY; i += LANES) AT(decay + i) = exponential(AT(x->g + at * KEY + i));
    for (int i = 0; i < KEY; i++) EACH(n) {
        state[i][n] *= decay[i];
        read[n] += k[i] * state[i][n];
        if (kept) kept->decayed[i][n] = state[i][n];
    }
    EACH(n) {
        floats error = AT(x->v + at * VALUE + n * LANES) - read[n];
        update[n] = x->beta[at] * error;
        if (kept) kept->error[n] = error;
    }
    for (int i = 0; i < KEY; i++) EACH(n) {
        state[i][n] += k[i] * update[n];
        if (out) result[n] += q[i] * state[i][n];
    }
    if (out) memcpy(out + at * VALUE, result, sizeof result);
    if (kept) memcpy(kept->decay, decay, sizeof decay);
}

// Takes the state's gradient back past the token in row `at`, and gives that token its gradients.
static void retreat(const Tensors *x, const Tensors *d, int64_t at, const Kept *kept, const float *d_outs, State d_state) {
    const float *q = x->q + at * KEY, *k = x->k + at * KEY;
    Row d_out, update, d_update = {0}, d_error;
    memcpy(d_out, d_outs + at * VALUE, sizeof d_out);
    for (int i = 0; i < KEY; i++) EACH(n) {
        d_state[i][n] += q[i] * d_out[n];
        d_update[n] += k[i] * d_state[i][n];
    }
    EACH(n) {
        update[n] = x->beta[at] * kept->error[n];
        d_error[n] = x->beta[at] * d_update[n];
    }
    d->beta[at] = dot((const float *)d_update, (const float *)kept->error, VALUE);
    memcpy(d->v + at * VALUE, d_error, sizeof d_error);
    for (int first = 0; first < KEY; first += LANES) {
        floats d_q[LANES] = {0}, d_k[LANES] = {0}, d_g[LANES] = {0};
        for (int lane = 0, i = first; lane < LANES; lane++, i++) EACH(n) {
            floats decayed = kept->decayed[i][n], d_decayed = d_state[i][n] - k[i] * d_error[n];
            d_q[lane] += (decayed + k[i] * update[n]) * d_out[n];
            d_k[lane] += d_state[i][n] * update[n] - decayed * d_error[n];
            d_g[lane] += d_decayed * decayed;
            d_state[i][n] = kept->decay[i] * d_decayed;
        }
        AT(d->q + at * KEY + first) = sums_of(d_q);
        AT(d->k + at * KEY + first) = sums_of(d_k);
        AT(d->g + at * KEY + first) = sums_of(d_g);
    }
}

// One head of one sequence: its state's number, and its rows.
typedef struct {
    int64_t number, first, step, tokens;
} Run;

static void forward(const Tensors *x, Run run, float *out) {
    for (int64_t t = 0; t < run.tokens; t++) advance(x, run.first + t * run.step, x->states[run.number], out, NULL);
}

static int backward(const Tensors *x, const Tensors *d, Run run, const float *d_out) {
    int64_t spans = (run.tokens + SPAN - 1) / SPAN;
    State *starts = aligned_alloc(64, spans * sizeof(State));
    if (!starts) return 1;
    memcpy(starts[0], x->states[run.number], sizeof(State));
    for (int64_t span = 1; span < spans; span++) {
        memcpy(starts[span], starts[span - 1], sizeof(State));
        for (int64_t t = (span - 1) * SPAN; t < span * SPAN; t++)
            advance(x, run.first + t * run.step, starts[span], NULL, NULL);
    }
    Kept kept[SPAN];
    for (int64_t span = spans - 1; span >= 0; span--) {
        int64_t first = run.first + span * SPAN * run.step, count = MIN(SPAN, run.tokens - span * SPAN);
        for (int64_t t = 0; t < count; t++) advance(x, first + t * run.step, starts[span], NULL, kept + t);
        for (int64_t t = count - 1; t >= 0; t--) retreat(x, d, first + t * run.step, kept + t, d_out, d->states[run.number]);
    }
    free(starts);
    return 0;
}

// Sequence n has the tokens from bounds[n] up to bounds[n + 1]. Forward, x->states become the final ones.
// With `d` it is backward: `out` is read as the output's gradient, and d->states go from the final states' gradients
// to the first ones'. Returns 1 if there is no memory.
int run(const Tensors *x, const Tensors *d, float *out, const int64_t *bounds, int64_t sequences, int64_t heads,
        int64_t threads) {
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed) if (bounds[sequences] * heads > 64)
    for (int64_t number = 0; number < sequences * heads; number++) {
        const int64_t *own = bounds + number / heads;
        Run run = {number, own[0] * heads + number % heads, heads, own[1] - own[0]};
        if (d) failed |= backward(x, d, run, out);
        else forward(x, run, out);
    }
    return failed;
}
