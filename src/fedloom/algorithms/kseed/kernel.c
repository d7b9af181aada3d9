/* out = source + a combination of directions. directions.py defines the numbers. */
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, VECTORS = 8 };
typedef uint32_t vector __attribute__((vector_size(64)));

static inline vector look_up(const uint32_t *table, vector nibble) {
    return (vector)_mm512_permutexvar_epi32((__m512i)nibble, _mm512_loadu_si512(table));
}
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, VECTORS = 4 };
typedef uint32_t vector __attribute__((vector_size(32)));

static inline vector look_up(const uint32_t *table, vector nibble) {
    __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps((const float *)table), (__m256i)nibble);
    __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps((const float *)table + 8), (__m256i)nibble);
    return (vector)_mm256_blendv_ps(low, high, (__m256)(nibble << 28));
}
#else
enum { LANES = 1, VECTORS = 8 };
typedef uint32_t vector;

static inline vector look_up(const uint32_t *table, vector nibble) { return table[nibble & 15]; }
#endif

enum { BLOCK = LANES * VECTORS, PIECE = 8192 };
#define WEYL 0x9E3779B1u
#define MIX(x) (x ^= x >> 16, x *= 0x7FEB352Du, x ^= x >> 15, x *= 0x846CA68Bu, x ^= x >> 16)

typedef struct {
    const uint32_t *keys, *tables;
    int64_t words;
    float unit;
    uint32_t dither, dropped;
    int bit;
} combination;

static inline void sum_tables(int32_t *totals, const uint32_t *points, uint32_t odd, combination c) {
    vector sums[VECTORS] = {0};
    for (int64_t w = 0; w < c.words; w++) {
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) {
            vector word;
            memcpy(&word, points + v * LANES, sizeof word);
            word ^= c.keys[w] * odd;
            MIX(word);
#pragma GCC unroll 8
            for (int n = 0; n < 8; n++) sums[v] += look_up(c.tables + (w * 8 + n) * 16, word >> 4 * n);
        }
    }
    memcpy(totals, sums, sizeof sums);
}

/* The same for a single ±1 direction, as in every local step. It needs no look-up. */
static inline void pick_signs(int32_t *totals, const uint32_t *points, uint32_t odd, combination c) {
    int32_t plus = c.tables[c.bit / 4 * 16 + 15];
    for (int i = 0; i < BLOCK; i++) {
        uint32_t word = points[i] ^ c.keys[0] * odd;
        MIX(word);
        totals[i] = word >> c.bit & 1 ? plus : -plus;
    }
}

/* At most BLOCK entries from `index` on, which share their high half. */
static inline void add_block(float *out, const float *source, int count, uint64_t index, combination c) {
    uint32_t odd = 2 * (uint32_t)(index >> 32) + 1, points[BLOCK];
    for (int i = 0; i < BLOCK; i++) points[i] = (uint32_t)index * WEYL + i * WEYL;

    int32_t totals[BLOCK];
    if (c.bit < 0) sum_tables(totals, points, odd, c);
    else pick_signs(totals, points, odd, c);
    for (int i = 0; i < count; i++) out[i] = source[i] + (float)totals[i] * c.unit;

    if (!c.dropped) return;
    for (int i = 0; i < count; i++) {
        uint32_t bits, noise = points[i] ^ c.dither * odd;
        MIX(noise);
        memcpy(&bits, out + i, sizeof bits);
        bits = (bits + (noise & c.dropped)) & ~c.dropped;
        memcpy(out + i, &bits, sizeof bits);
    }
}

/* Entry (r, column) has the index start + rows[r] * width + column. Without `rows`, there is one. */
void add_combination(float *out, const float *source, int64_t size, int64_t start, const int64_t *rows,
                     int64_t width, const uint32_t *keys, const uint32_t *tables, int64_t words, float unit,
                     uint32_t dither, uint32_t dropped, int bit, int threads) {
    combination c = {keys, tables, words, unit, dither, dropped, bit};
    int64_t pieces_in_row = (width + PIECE - 1) / PIECE, pieces = size / width * pieces_in_row;
#pragma omp parallel for num_threads(threads) if (threads > 1 && size > PIECE)
    for (int64_t piece = 0; piece < pieces; piece++) {
        int64_t r = piece / pieces_in_row, column = piece % pieces_in_row * PIECE;
        int64_t end = column + PIECE < width ? column + PIECE : width;
        while (column < end) {
            uint64_t index = start + (rows ? rows[r] * width : 0) + column;
            int64_t count = ((int64_t)1 << 32) - (uint32_t)index, at = r * width + column;
            if (count > end - column) count = end - column;
            if (count >= BLOCK) add_block(out + at, source + at, count = BLOCK, index, c);
            else add_block(out + at, source + at, count, index, c);
            column += count;
        }
    }
}
