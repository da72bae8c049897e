// Attention of one query for each row over that row's pages, read where they lie.
// Constants: GROUP query heads share a key head; keys are DK wide and values DV, both at least 16;
// a page has PAGE tokens, WIDTH apart. WINDOWED and SINKS say whether `window` and `sinks` count.
#include "vectors.h"

#define NONE -1e30f
#define SPAN 256  // tokens whose scores are held at once
#define LEAST_PART 128  // tokens that are worth a task of their own

// Where a width is no multiple of LANES, its last vector overlaps the one before, and only the new lanes count.
#define EACH_VECTOR(d, width) for (int n = 0, d = 0; n < width; n += LANES, d = MIN(n, width - LANES))
#define NEW_LANES(x) where((ints){FROM(0, 1)} >= n - d, x, (floats){0})

INLINE floats dots(const float *q, const float *keys) {
    floats parts[LANES] = {0};
    EACH_VECTOR(d, DK) {
        floats query = DK % LANES ? NEW_LANES(AT(q + d)) : AT(q + d);
        UNROLL for (int t = 0; t < LANES; t++) parts[t] += query * AT(keys + t * WIDTH + d);
    }
    return sums_of(parts);
}

INLINE void add_weighted(float *sum, const float *weights, const float *values, int count) {
    EACH_VECTOR(d, DV) {
        floats part = {0};
        UNROLL for (int t = 0; t < LANES; t++)
            if (t < count) part += weights[t] * AT(values + t * WIDTH + d);
        AT(sum + d) += DV % LANES ? NEW_LANES(part) : part;
    }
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

// Query n of the tile is head n % GROUP of row n / GROUP, and rows are `row_stride` heads apart.
static void attend_together(const float *q, const float *k, const float *v, int64_t page_stride, const int64_t *pages,
                            int64_t count, int rows, int64_t row_stride, float scale, Progress *progress, float *out) {
#define HEAD(n) ((n) / GROUP * row_stride + (n) % GROUP)
    floats zero = {0}, queries[DK][2] = {0}, sums[DV][2] = {0}, weights[PAGE][2];
    floats largest[2] = {zero + NONE, zero + NONE}, totals[2] = {0}, kept[2];
    for (int n = 0; n < rows * GROUP; n++)
        for (int d = 0; d < DK; d++) queries[d][n / LANES][n % LANES] = q[HEAD(n) * DK + d] * scale;
    for (int64_t page = 0; page < count; page++) {
        const float *keys = k + pages[page] * page_stride, *values = v + pages[page] * page_stride;
        const float *next = k + pages[MIN(page + 1, count - 1)] * page_stride;
        for (int t = 0; t < PAGE; t += 4) {
            floats parts[4][2] = {0};
            for (int d = 0; d < 4 * WIDTH; d += 16) __builtin_prefetch(next + t * WIDTH + d, 0, 2);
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

// Goes on from `progress` with `length` tokens of one row's own pages, of which the first `masked` do not count.
static void attend(const float *q, const float *k, const float *v, int64_t page_stride, const int64_t *pages,
                   int64_t length, int masked, Progress *progress, float scale, float *out) {
    float largest[GROUP], weights[GROUP][SPAN];
    floats zero = {0}, totals[GROUP] = {0};
    for (int g = 0; g < GROUP; g++) largest[g] = progress[g].largest, totals[g][0] = progress[g].total;
    for (; length > 0; length -= SPAN, pages += SPAN / PAGE, masked = 0) {
#define TOKEN(t) (pages[(t) / PAGE] * page_stride + (t) % PAGE * WIDTH)
        int count = MIN(SPAN, length);
        for (int t = 0; t < count; t += LANES) {
            const float *next = k + TOKEN(t + LANES < length ? t + LANES : t);
            for (int d = 0; d < LANES * WIDTH; d += 16) __builtin_prefetch(next + d, 0, 2);
            ints there = (ints){FROM(0, 1)} < count - t;
            if (WINDOWED) there &= (ints){FROM(0, 1)} >= masked - t;
            for (int g = 0; g < GROUP; g++)
                AT(weights[g] + t) = where(there, dots(q + g * DK, k + TOKEN(t)) * scale, zero + NONE);
        }
        for (int g = 0; g < GROUP; g++) {
            floats tops = zero + largest[g];
            for (int t = 0; t < count; t += LANES) tops = where(AT(weights[g] + t) > tops, AT(weights[g] + t), tops);
            float top = NONE;
            for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
            float kept = exponential(zero + (largest[g] - top))[0];
            largest[g] = top, totals[g] *= kept;
            for (int d = 0; d < DV; d++) out[g * DV + d] *= kept;
            for (int t = 0; t < count; t += LANES) totals[g] += AT(weights[g] + t) = exponential(AT(weights[g] + t) - top);
        }
        for (int t = 0; t < count; t += LANES)
            for (int g = 0; g < GROUP; g++)
                if (count - t >= LANES) add_weighted(out + g * DV, weights[g] + t, v + TOKEN(t), LANES);
                else add_weighted(out + g * DV, weights[g] + t, v + TOKEN(t), count - t);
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
    const float *q, *k, *v, *sinks;
    const int64_t *table, *lengths;
    int64_t rows, heads, page_stride, head_stride, table_stride, window, parts;
    float scale;
    Progress *progress;  // [parts, queries]
    float *sums;         // [parts, queries, DV]
} Work;

// One part of the pages, for one key head and the tile of rows that begins at `first`.
static void attend_part(const Work *work, int64_t head, int64_t first, int64_t part) {
    const float *k = work->k + head * work->head_stride, *v = work->v + head * work->head_stride;
    const float *sinks = SINKS && !part ? work->sinks + head * GROUP : NULL;
    const int64_t *pages = work->table + first * work->table_stride, *lengths = work->lengths + first;
    int64_t rows = MIN(TILE, work->rows - first), row_stride = work->heads * GROUP;
    int64_t query = first * row_stride + head * GROUP, place = part * work->rows * row_stride + query;
    const float *q = work->q + query * DK;
    Progress *progress = work->progress + place;
    float *sums = work->sums + place * DV;

    int64_t shared = TILE > 1 ? shared_pages(pages, work->table_stride, lengths, rows) : 0;
    int64_t from = shared * part / work->parts, to = shared * (part + 1) / work->parts;
    if (shared)
        attend_together(q, k, v, work->page_stride, pages + from, to - from, rows, row_stride, work->scale, progress, sums);
    for (int row = 0; row < rows; row++, pages += work->table_stride) {
        int64_t at = row * row_stride;
        if (!shared) begin(sinks, progress + at, sums + at * DV);
        Tokens own = part_of(lengths[row], shared, work->window, part, work->parts);
        attend(q + at * DK, k, v, work->page_stride, pages + own.first_page, own.count, own.masked, progress + at,
               work->scale, sums + at * DV);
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
int run(const float *q, const float *k, const float *v, const int64_t *table, const int64_t *lengths, float *out,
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
