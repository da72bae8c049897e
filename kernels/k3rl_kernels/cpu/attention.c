// Attention of one query for each row over that row's pages, read where they lie.
// Constants: GROUP query heads share a key head; keys are DK wide and values DV, both at least 16;
// a page has PAGE tokens, WIDTH apart. WINDOWED and SINKS say whether `window` and `sinks` count. HALVES is cache.h's.
#include "cache.h"

#define NONE -1e30f
#define SPAN 64         // tokens whose scores are held at once
#define LEAST_PART 128  // tokens that are worth a task of their own

// Where a width is no multiple of LANES, its last vector overlaps the one before, and only the new lanes count.
#define EACH_VECTOR(d, width) for (int n = 0, d = 0; n < width; n += LANES, d = MIN(n, width - LANES))
#define NEW_LANES(x) where((ints){FROM(0, 1)} >= n - d, x, (floats){0})

// So many of a group's heads use each key and value that is read. Their sums take half of the registers.
#define PASSES ((GROUP + LANES / 4 - 1) / (LANES / 4))
#define HEADS ((GROUP + PASSES - 1) / PASSES)
#define EACH_HEAD(h, g, first) UNROLL for (int h = 0, g = first; h < HEADS; h++, g = MIN(first + h, GROUP - 1))

// What is left of one row's keys and values, from a page's start.
typedef struct {
    const Cached *k, *v;
    const int64_t *pages;
    int64_t page_stride, length;
} Past;

INLINE int64_t offset(Past past, unsigned token) { return past.pages[token / PAGE] * past.page_stride + token % PAGE * WIDTH; }

INLINE void fetch(const Cached *first, int tokens) {
    UNROLL for (int d = 0; d < tokens * WIDTH; d += 64 / sizeof(Cached)) __builtin_prefetch(first + d, 0, 2);
}

// Reading and computing overlap only if the reading is spread out. So for every four tokens that are scored, and for
// every four whose values are added, two of the next span are fetched.
INLINE void fetch_pair(Past past, int token) {
    if (token < past.length) fetch(past.k + offset(past, token), 2);
}

// The products of HEADS queries, from the one numbered `first`, with the LANES keys from `token` on.
INLINE void score(Past past, int token, const float *q, int first, float scores[GROUP][SPAN]) {
    const Cached *keys = past.k + offset(past, token);
    floats quarters[HEADS][LANES / 4];
    UNROLL for (int t = 0; t < LANES; t += 4) {
        if (!first) fetch_pair(past, SPAN + (token + t) / 2);
        floats parts[HEADS][4] = {0};
        EACH_VECTOR(d, DK) {
            floats four[4];
            UNROLL for (int i = 0; i < 4; i++) four[i] = read_cached(keys + (t + i) * WIDTH + d);
            EACH_HEAD(h, g, first) {
                floats query = DK % LANES ? NEW_LANES(AT(q + g * DK + d)) : AT(q + g * DK + d);
                UNROLL for (int i = 0; i < 4; i++) parts[h][i] += query * four[i];
            }
        }
        UNROLL for (int h = 0; h < HEADS; h++) quarters[h][t / 4] = sums_by_neighbours(parts[h], 4);
    }
    EACH_HEAD(h, g, first) AT(scores[g] + token) = sums_by_neighbours(quarters[h], LANES / 4);
}

// Adds the weighted values of `count` tokens to the sums of HEADS queries, in four vectors of channels.
INLINE void add_values(Past past, int count, float weights[GROUP][SPAN], int first, int channel, float *sums) {
#define EACH_OF_FOUR(i) UNROLL for (int i = 0, n, d; n = channel + i * LANES, d = MIN(n, DV - LANES), i < MIN(4, VECTORS); i++)
    enum { VECTORS = (DV + LANES - 1) / LANES };
    floats parts[HEADS][4] = {0};
    for (int t = 0; t < count; t++) {
        if (!first && !channel && t % 4 == 0) fetch_pair(past, SPAN + (SPAN + t) / 2);
        const Cached *values = past.v + offset(past, t);
        floats four[4];
        EACH_OF_FOUR(i) four[i] = read_cached(values + d);
        EACH_HEAD(h, g, first) EACH_OF_FOUR(i) parts[h][i] += weights[g][t] * four[i];
    }
    EACH_HEAD(h, g, first)
        if (g == first + h) EACH_OF_FOUR(i) AT(sums + g * DV + d) += NEW_LANES(parts[h][i]);
}

// The softmax of one query over the keys that it has seen so far. Its weighted values are in the output.
typedef struct {
    float largest, total;
} Progress;

// Rows that begin with the same pages read those together, with a lane for each query.
#define TILE (WINDOWED || SINKS || GROUP > LANES || DV % 4 ? 1 : 2 * LANES / GROUP)
#define EACH(n, v) UNROLL for (int n = 0; n < 4; n++) UNROLL for (int v = 0; v < 2; v++)

// Adds the products of four numbers, which are `stride` apart, with two vectors.
INLINE void add_outer(floats parts[4][2], const float *numbers, int stride, const floats *vectors) {
    floats both[] = {vectors[0], vectors[1]};
    UNROLL for (int half = 0; half < 2; half++) IN_REGISTER(both[half]);
    EACH(n, half) parts[n][half] += numbers[n * stride] * both[half];
}

static int64_t shared_pages(const int64_t *table, int64_t table_stride, const int64_t *lengths, int rows) {
    int64_t shared = lengths[0] / PAGE;
    for (int row = 1; row < rows; row++) {
        int64_t most = MIN(shared, lengths[row] / PAGE);
        for (shared = 0; shared < most && table[row * table_stride + shared] == table[shared];) shared++;
    }
    return rows * GROUP > LANES / 2 && rows > 1 ? shared : 0;
}

// A page's keys or values in FP32, which are put in `room` if need be.
INLINE const float *widened(const Cached *page, int width, float room[PAGE][WIDTH]) {
    if (!HALVES) return (const float *)page;
    for (int t = 0; t < PAGE; t++) EACH_VECTOR(d, width) AT(room[t] + d) = read_cached(page + t * WIDTH + d);
    return *room;
}

// Query n of the tile is head n % GROUP of row n / GROUP, and rows are `row_stride` heads apart. The pages are whole.
static void attend_together(const float *q, Past past, int rows, int64_t row_stride, float scale, Progress *progress,
                            float *out) {
#define HEAD(n) ((n) / GROUP * row_stride + (n) % GROUP)
    floats zero = {0}, queries[DK][2] = {0}, sums[DV][2] = {0}, weights[PAGE][2];
    floats largest[2] = {zero + NONE, zero + NONE}, totals[2] = {0}, kept[2];
    for (int n = 0; n < rows * GROUP; n++)
        for (int d = 0; d < DK; d++) queries[d][n / LANES][n % LANES] = q[HEAD(n) * DK + d] * scale;
    float room[PAGE][WIDTH];
    for (; past.length > 0; past.length -= PAGE, past.pages++) {
        const float *keys = widened(past.k + offset(past, 0), DK, room);
        for (int t = 0; t < PAGE; t += 4) {
            floats parts[4][2] = {0};
            if (past.length > PAGE) fetch(past.k + offset(past, PAGE + t), 4);
            for (int d = 0; d < DK; d++) add_outer(parts, keys + t * WIDTH + d, WIDTH, queries[d]);
            EACH(n, half) weights[t + n][half] = parts[n][half];
        }
        for (int half = 0; half < 2; half++) {
            floats top = largest[half];
            for (int t = 0; t < PAGE; t++) top = where(weights[t][half] > top, weights[t][half], top);
            kept[half] = exponential(largest[half] - top);
            largest[half] = top, totals[half] *= kept[half];
            for (int t = 0; t < PAGE; t++) totals[half] += weights[t][half] = exponential(weights[t][half] - top);
        }
        const float *values = widened(past.v + offset(past, 0), DV, room);
        for (int d = 0; d + 4 <= DV; d += 4) {
            floats parts[4][2];
            EACH(n, half) parts[n][half] = sums[d + n][half] * kept[half];
            for (int t = 0; t < PAGE; t++) add_outer(parts, values + t * WIDTH + d, 1, weights[t]);
            EACH(n, half) sums[d + n][half] = parts[n][half];
        }
    }
    for (int n = 0; n < rows * GROUP; n++) {
        progress[HEAD(n)] = (Progress){largest[n / LANES][n % LANES], totals[n / LANES][n % LANES]};
        for (int d = 0; d < DV; d++) out[HEAD(n) * DV + d] = sums[d][n / LANES][n % LANES];
    }
}

// Goes on from `progress` with one row's own tokens, of which the first `masked` do not count.
static void attend(const float *q, Past past, int masked, Progress *progress, float scale, float *out) {
    float largest[GROUP], weights[GROUP][SPAN];
    floats zero = {0}, totals[GROUP] = {0};
    for (int g = 0; g < GROUP; g++) largest[g] = progress[g].largest, totals[g][0] = progress[g].total;
    for (int t = 0; t < SPAN; t += 2) fetch_pair(past, t);
    for (; past.length > 0; past.length -= SPAN, past.pages += SPAN / PAGE, masked = 0) {
        int count = MIN(SPAN, past.length);
        for (int t = 0; t < count; t += LANES)
            for (int first = 0; first < GROUP; first += HEADS) score(past, t, q, first, weights);
        for (int g = 0; g < GROUP; g++) {
            floats tops = zero + largest[g];
            for (int t = 0; t < count; t += LANES) {
                ints tokens = (ints){FROM(0, 1)} + t, counts = (tokens >= masked) & (tokens < count);
                floats scores = AT(weights[g] + t) = where(counts, AT(weights[g] + t) * scale, zero + NONE);
                tops = where(scores > tops, scores, tops);
            }
            float top = NONE;
            for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
            float kept = exponential(zero + (largest[g] - top))[0];
            largest[g] = top, totals[g] *= kept;
            for (int d = 0; d < DV; d++) out[g * DV + d] *= kept;
            for (int t = 0; t < count; t += LANES) totals[g] += AT(weights[g] + t) = exponential(AT(weights[g] + t) - top);
        }
        for (int first = 0; first < GROUP; first += HEADS)
            for (int channel = 0; channel < DV; channel += 4 * LANES) add_values(past, count, weights, first, channel, out);
    }
    for (int g = 0; g < GROUP; g++) {
        progress[g] = (Progress){largest[g], 0};
        for (int lane = 0; lane < LANES; lane++) progress[g].total += totals[g][lane];
    }
}

// Before any key. A sink is a score that has no value.
static void begin(const float *sinks, Progress *progress, float *sums) {
    memset(sums, 0, GROUP * DV * sizeof(float));
    for (int g = 0; g < GROUP; g++) progress[g] = sinks ? (Progress){sinks[g], 1} : (Progress){NONE, 0};
}

typedef struct {
    int64_t first_page, count;
    int masked;
} Tokens;

// One part of a row's tokens after its `shared` pages. Whole pages before the window are skipped, and the rest of the
// tokens before it are masked.
static Tokens part_of(int64_t length, int64_t shared, int64_t window, int64_t part, int64_t parts) {
    int64_t start = WINDOWED && length > window ? length - window : shared * PAGE;
    int64_t first = start / PAGE, pages = (length + PAGE - 1) / PAGE - first;
    int64_t from = first + pages * part / parts, to = first + pages * (part + 1) / parts;
    return (Tokens){from, MIN(to * PAGE, length) - from * PAGE, from == first ? start % PAGE : 0};
}

// Split-KV, as in Flash-Decoding. With only a few tasks some threads would idle, so each task's pages are cut into the
// fewest parts that divide evenly among the threads, if the rows are long enough.
static int64_t count_parts(int64_t tasks, const int64_t *lengths, int64_t rows, int64_t threads) {
    int64_t longest = 0, parts = 1;
    for (int64_t row = 0; row < rows; row++) longest = MAX(longest, lengths[row]);
    while (tasks < 4 * threads && tasks * parts % threads && (parts + 1) * LEAST_PART <= longest) parts++;
    return parts;
}

// One query's output from its parts, which are `stride` queries apart. `out` may be the first part's sums.
static void finish(const Progress *progress, const float *sums, int64_t parts, int64_t stride, float *out) {
    float largest = NONE, total = 0, merged[DV] = {0};
    for (int64_t part = 0; part < parts; part++) largest = MAX(largest, progress[part * stride].largest);
    for (int64_t at = 0; at < parts * stride; at += stride) {
        float kept = exponential((floats){0} + (progress[at].largest - largest))[0];
        total += kept * progress[at].total;
        for (int d = 0; d < DV; d++) merged[d] += kept * sums[at * DV + d];
    }
    for (int d = 0; d < DV; d++) out[d] = merged[d] / total;
}

typedef struct {
    const float *q;
    const Cached *k, *v;
    const float *sinks;
    const int64_t *table, *lengths;
    int64_t rows, heads, page_stride, head_stride, table_stride, window, parts;
    float scale;
    Progress *progress;  // [parts, queries]
    float *sums;         // [parts, queries, DV]
} Work;

// One part of the pages, for one key head and the tile of rows that begins at `first`.
static void attend_part(const Work *work, int64_t head, int64_t first, int64_t part) {
    const Cached *k = work->k + head * work->head_stride, *v = work->v + head * work->head_stride;
    const float *sinks = SINKS && !part ? work->sinks + head * GROUP : NULL;
    const int64_t *pages = work->table + first * work->table_stride, *lengths = work->lengths + first;
    int64_t rows = MIN(TILE, work->rows - first), row_stride = work->heads * GROUP;
    int64_t query = first * row_stride + head * GROUP, place = part * work->rows * row_stride + query;
    const float *q = work->q + query * DK;
    Progress *progress = work->progress + place;
    float *sums = work->sums + place * DV;

    int64_t shared = TILE > 1 ? shared_pages(pages, work->table_stride, lengths, rows) : 0;
    int64_t from = shared * part / work->parts, to = shared * (part + 1) / work->parts;
    Past common = {k, v, pages + from, work->page_stride, (to - from) * PAGE};
    if (shared) attend_together(q, common, rows, row_stride, work->scale, progress, sums);
    for (int row = 0; row < rows; row++, pages += work->table_stride) {
        int64_t at = row * row_stride;
        if (!shared) begin(sinks, progress + at, sums + at * DV);
        Tokens own = part_of(lengths[row], shared, work->window, part, work->parts);
        Past past = {k, v, pages + own.first_page, work->page_stride, own.count};
        attend(q + at * DK, past, own.masked, progress + at, work->scale, sums + at * DV);
    }
}

static void attend_all(const Work *work, float *out, int64_t threads) {
    int64_t queries = work->rows * work->heads * GROUP;
#pragma omp parallel num_threads(threads)
    {
        // Head by head, so that the rows of a group find their shared prompt still in the processor's cache.
#pragma omp for schedule(dynamic) collapse(3)
        for (int64_t head = 0; head < work->heads; head++)
            for (int64_t first = 0; first < work->rows; first += TILE)
                for (int64_t part = 0; part < work->parts; part++) attend_part(work, head, first, part);
#pragma omp for schedule(static) nowait
        for (int64_t query = 0; query < queries; query++)
            finish(work->progress + query, work->sums + query * DV, work->parts, queries, out + query * DV);
    }
}

// Returns 1 if there is no memory.
int run(const float *q, const Cached *k, const Cached *v, const int64_t *table, const int64_t *lengths, float *out,
        int64_t rows, int64_t heads, int64_t page_stride, int64_t head_stride, int64_t table_stride,
        const float *scale, int64_t window, const float *sinks, int64_t threads) {
    int64_t queries = rows * heads * GROUP, tasks = heads * ((rows + TILE - 1) / TILE);
    int64_t parts = count_parts(tasks, lengths, rows, threads);
    Progress *progress = malloc(parts * queries * sizeof(Progress));
    float *sums = parts > 1 ? malloc(parts * queries * DV * sizeof(float)) : out;
    int has_memory = progress && sums;
    Work work = {
        q, k, v, sinks, table, lengths, rows, heads, page_stride, head_stride, table_stride, window, parts,
        *scale, progress, sums,
    };
    if (has_memory) attend_all(&work, out, threads);
    free(progress);
    if (parts > 1) free(sums);
    return !has_memory;
}
