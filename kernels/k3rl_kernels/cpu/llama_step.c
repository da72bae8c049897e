// All of a Llama's layers for one token of each row, by calling the other kernels with no Python between them.
// The gaps are then so short that the threads never go to sleep.
// Constants: HIDDEN, INNER (the MLP's width), HEADS, KEY_HEADS, HEAD (a head's width), PAGE and HALVES.
#include "cache.h"
#include "int16.h"

#define QUERIES (HEADS * HEAD)
#define KEYS (KEY_HEADS * HEAD)
#define ENTRY (2 * HEAD)  // a head's key and value, side by side in the cache
#define WIDEST MAX(MAX(HIDDEN, INNER), QUERIES)

typedef int64_t size;
typedef int Norm(const float *, const float *, const float *, size, size, float *, const float *, float *);

// The function `run` of each file.
typedef struct {
    int (*pack)(const float *, ints *, size, size, size, size, size);
    int (*multiply)(const ints *, const ints *, float *, size, size, size, size, size, size);
    Norm *norm, *head_norm;
    int (*rotate)(const float *, size, const float *, const float *, float *, size, size, size, size);
    int (*attend)(const float *, const Cached *, const Cached *, const size *, const size *, float *, size, size, size,
                  size, size, const float *, size, const float *, size);
    int (*swiglu)(const float *, const float *, const float *, size, size, size, float *, const float *, float *);
} Kernels;

typedef struct {
    const ints *weight;
    const float *bias;  // or null
} Projection;

typedef struct {
    Cached *cache;                                             // [pages, KEY_HEADS, PAGE, ENTRY]
    const float *attention_norm, *mlp_norm, *q_norm, *k_norm;  // the last two may be null
    Projection q, k, v, o, gate, up, down;
} Layer;

typedef struct {
    const Kernels *kernels;
    const float *eps, *scale, *cos, *sin;
    const size *table, *lengths;  // a row's length includes its new token
    size rows, table_stride, page_stride, threads;
    float *x;        // the residual stream
    float *room[4];  // for results on the way; each function names those that it uses
    ints *packed;
} Step;

static void pack(const Step *step, const float *x, size width) {
    step->kernels->pack(x, step->packed, step->rows, width, width, 1, step->threads);
}

static void pack_normalised(const Step *step, const float *weight) {
    float *normalised = step->room[0];
    step->kernels->norm(step->x, weight, step->eps, step->rows, step->threads, normalised, NULL, NULL);
    pack(step, normalised, HIDDEN);
}

// Multiplies what was packed last. With `adds`, the result is added to `out`.
static void project(const Step *step, Projection by, size inputs, size outputs, float *out, int adds) {
    step->kernels->multiply(step->packed, by.weight, out, step->rows, outputs, inputs, outputs, adds, step->threads);
    if (!by.bias) return;
    for (size row = 0; row < step->rows; row++)
        for (size column = 0; column < outputs; column++) out[row * outputs + column] += by.bias[column];
}

// Queries or keys: projected, normalised if there is a `norm`, and rotated into `out`. Overwrites rooms 0 and 1.
static void rotated_heads(const Step *step, Projection by, const float *norm, size heads, float *out) {
    float *projected = step->room[0], *normalised = step->room[1];
    project(step, by, HIDDEN, heads * HEAD, projected, 0);
    if (norm) step->kernels->head_norm(projected, norm, step->eps, step->rows * heads, 1, normalised, NULL, NULL);
    const float *from = norm ? normalised : projected;
    step->kernels->rotate(from, heads * HEAD, step->cos, step->sin, out, step->rows, heads, 1, step->threads);
}

static void append(const Step *step, Cached *cache, const float *k, const float *v) {
    for (size row = 0; row < step->rows; row++) {
        size position = step->lengths[row] - 1;
        size page = step->table[row * step->table_stride + position / PAGE];
        for (size head = 0; head < KEY_HEADS; head++) {
            Cached *entry = cache + page * step->page_stride + (head * PAGE + position % PAGE) * ENTRY;
            for (size d = 0, at = row * KEYS + head * HEAD; d < HEAD; d++, at++) {
                entry[d] = to_cached(k[at]);
                entry[HEAD + d] = to_cached(v[at]);
            }
        }
    }
}

// Returns 1 if there is no memory.
static int add_attention(const Step *step, const Layer *layer) {
    float *v = step->room[0], *out = step->room[1], *q = step->room[2], *k = step->room[3];
    pack_normalised(step, layer->attention_norm);
    rotated_heads(step, layer->q, layer->q_norm, HEADS, q);
    rotated_heads(step, layer->k, layer->k_norm, KEY_HEADS, k);
    project(step, layer->v, HIDDEN, KEYS, v, 0);
    append(step, layer->cache, k, v);
    if (step->kernels->attend(q, layer->cache, layer->cache + HEAD, step->table, step->lengths, out, step->rows,
                              KEY_HEADS, step->page_stride, PAGE * ENTRY, step->table_stride, step->scale, 0, NULL,
                              step->threads))
        return 1;
    pack(step, out, QUERIES);
    project(step, layer->o, QUERIES, HIDDEN, step->x, 1);
    return 0;
}

static void add_mlp(const Step *step, const Layer *layer) {
    float *gate = step->room[0], *up = step->room[1], *hidden = step->room[2];
    pack_normalised(step, layer->mlp_norm);
    project(step, layer->gate, HIDDEN, INNER, gate, 0);
    project(step, layer->up, HIDDEN, INNER, up, 0);
    step->kernels->swiglu(gate, up, NULL, INNER, step->rows, step->threads, hidden, NULL, NULL);
    pack(step, hidden, INNER);
    project(step, layer->down, INNER, HIDDEN, step->x, 1);
}

// Changes x [rows, HIDDEN] in place. Returns 1 if there is no memory.
int run(const Kernels *kernels, const Layer *layers, size count, size page_stride, const float *eps, const float *scale,
        float *x, const float *cos, const float *sin, const size *table, size table_stride, const size *lengths,
        size rows, size threads) {
    size room = rows * WIDEST;
    float *results = malloc(4 * room * sizeof(float));
    ints *packed = aligned_alloc(sizeof(ints), 2 * PARTS(rows, STEP) * PANEL_VECTORS(WIDEST) * sizeof(ints));
    int has_memory = results && packed;
    if (has_memory) {
        Step step = {
            kernels, eps, scale, cos, sin, table, lengths, rows, table_stride, page_stride, threads,
            x, {results, results + room, results + 2 * room, results + 3 * room}, packed,
        };
        for (const Layer *layer = layers; has_memory && layer < layers + count; layer++) {
            has_memory = !add_attention(&step, layer);
            if (has_memory) add_mlp(&step, layer);
        }
    }
    free(results);
    free(packed);
    return !has_memory;
}
