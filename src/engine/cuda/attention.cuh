// Attention in bf16 on the tensor cores, with scores that never leave the registers. The method is
// FlashAttention-2's (Dao, 2023), but with a kernel for each side's gradients in place of atomics.
//
// A block owns 64 tokens of one head, 16 to a warp. The tokens on the other side of their scores
// pass through shared memory in tiles, of which one is fetched while another is used.

#pragma once

#include "dropout.cuh"
#ifdef __CUDACC__
#include "warps.cuh"
#endif

namespace attention {

constexpr int OWN = 64, THREADS = 128;
constexpr float LOG2_E = 1.44269504f;

struct Call {
    // `logsumexp` has a row for each head, and in it a `RowStats` for each token. A row of `blocks` is the
    // first token of a sequence, its length, and the position of the block in it.
    View q, k, v, y, logsumexp, blocks, keys, dy, dq, dk, dv;
    // A query sees from `behind` tokens before it to `ahead` after it. `past` keys precede the first.
    Int size, past, behind, ahead;
    float scale;
    Int layer_key, threshold;
    float gain;
};

// What the backward pass needs of a query's whole row of scores.
struct alignas(8) RowStats {
    // The base-2 logarithm of softmax's divisor, and the product of the output and its gradient.
    float logsumexp, delta;
};

// One head of one sequence.
struct Strip {
    unsigned short* data;
    Int stride;
    int len, size;

    __device__ bool has(int row, int col) const { return row < len && col < size; }
    __device__ unsigned* at(int row, int col) const {
        CHECK(0 <= row && has(row, col));
        return reinterpret_cast<unsigned*>(data + row * stride + col);
    }
};

// The block's tokens, and which of the other side they meet.
struct Block {
    int head, start, len, first, size;
    int others, before, after;

    __device__ Block(const Call& call, bool owns_keys) : size(call.size) {
        const int heads = unsigned((owns_keys ? call.k : call.q).cols) / size, index = blockIdx.x / heads;
        // Late queries and early keys have the most to do, and so go first.
        auto field = [&](int col) {
            return *place<unsigned>(call.blocks, owns_keys ? index : call.blocks.rows - 1 - index, col);
        };
        head = blockIdx.x % heads, start = field(0), len = field(1), first = field(2);
        others = len + call.past;
        before = owns_keys ? call.ahead : call.behind - call.past;
        after = owns_keys ? call.behind : call.ahead + call.past;
    }

    __device__ Strip strip(const View& view, int head, int len) const {
        CHECK(start + len <= view.rows && (head + 1) * size <= view.cols && view.stride % 8 == 0);
        CHECK(is_aligned(view.data, 16) && size % 8 == 0);
        return {place<unsigned short>(view, start, head * size), view.stride, len, size};
    }

    // This thread's upper or lower row.
    __device__ int row(int half) const { return first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
    __device__ int from(int row) const { return row > before ? row - before : 0; }
    __device__ int to(int row) const { return row + after < others ? row + after + 1 : others; }
    __device__ int end() const { return to(first + OWN - 1); }
};

// The first of this thread's two columns in the `index`th eight.
INLINE int column(int index) { return 8 * index + threadIdx.x % 4 * 2; }

// A warp's 16 rows, as sums and as the left side of a product.
template <int COLS>
using Sums = float[COLS / 8][4];
template <int COLS>
using Left = unsigned[COLS / 16][4];

template <int SIZE>
struct Tile {
    static constexpr int ROWS = 4096 / SIZE;
    // The padding puts eight rows in different banks.
    alignas(16) unsigned short values[ROWS][SIZE + 8];

    __device__ void fetch(const Strip& strip, int first) {
        UPTO(i, ROWS * SIZE / 8 / THREADS) {
            const int row = threadIdx.x / (SIZE / 8) + i * (THREADS * 8 / SIZE), col = threadIdx.x % (SIZE / 8) * 8;
            const bool is_there = strip.has(first + row, col);
            begin_copy<16>(&values[row][col], is_there ? strip.at(first + row, col) : strip.at(0, 0), is_there);
        }
    }

    // `sums` += `left` times the transpose of COUNT rows.
    template <int COUNT>
    __device__ void across(Sums<COUNT>& sums, const Left<SIZE>& left, int first) const {
        const int lane = threadIdx.x % 32;
        UPTO(i, SIZE / 16) UPTO(j, COUNT / 16) {
            unsigned right[4];
            read_blocks<false>(right, &values[first + 16 * j + lane % 8 + lane / 16 * 8][16 * i + lane / 8 % 2 * 8]);
            UPTO(half, 2) multiply(sums[2 * j + half], left[i], right[2 * half], right[2 * half + 1]);
        }
    }

    // `sums` += `weights` times COUNT rows.
    template <int COUNT>
    __device__ void weigh(Sums<SIZE>& sums, const Sums<COUNT>& weights, int first) const {
        const int lane = threadIdx.x % 32;
        UPTO(j, COUNT / 16) {
            unsigned left[4], right[4];
            UPTO(n, 4) left[n] = pair(weights[2 * j + n / 2][n % 2 * 2], weights[2 * j + n / 2][n % 2 * 2 + 1]);
            UPTO(i, SIZE / 16) {
                read_blocks<true>(right, &values[first + 16 * j + lane % 16][16 * i + lane / 16 * 8]);
                UPTO(half, 2) multiply(sums[2 * i + half], left, right[2 * half], right[2 * half + 1]);
            }
        }
    }
};

template <int SIZE>
INLINE void read(Left<SIZE>& left, const Block& block, const Strip& strip) {
    UPTO(i, SIZE / 16) UPTO(n, 4) {
        const int row = block.row(n % 2), col = column(2 * i + n / 2);
        left[i][n] = strip.has(row, col) ? *strip.at(row, col) : 0;
    }
}

template <int SIZE>
INLINE void write(const Strip& strip, const Block& block, const Sums<SIZE>& sums, float upper, float lower) {
    UPTO(i, SIZE / 8) UPTO(half, 2) if (strip.has(block.row(half), column(i))) {
        const float factor = half ? lower : upper;
        *strip.at(block.row(half), column(i)) = pair(sums[i][2 * half] * factor, sums[i][2 * half + 1] * factor);
    }
}

// Takes out the scores with those of COUNT others, from `first` on, that a row does not meet.
template <int COUNT>
INLINE void hide(Sums<COUNT>& scores, const Block& block, int first) {
    if (block.from(block.first + OWN - 1) <= first && first + COUNT <= block.to(block.first)) return;
    UPTO(j, COUNT / 8) UPTO(n, 4) {
        const int row = block.row(n / 2), other = first + column(j) + n % 2;
        if (other < block.from(row) || other >= block.to(row)) scores[j][n] = -INFINITY;
    }
}

// Over the four threads that share a row.
template <typename Combine>
INLINE float over_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, 1));
    return combine(value, __shfl_xor_sync(0xffffffff, value, 2));
}

INLINE RowStats* row_stats(const Call& call, int head, int token) {
    return reinterpret_cast<RowStats*>(place<float>(call.logsumexp, head, 2 * token));
}

INLINE Mask mask(const Call& call, const Block& block, int head, int row) {
    return mask_of(call.keys, block.start + (row < block.len ? row : 0), call.layer_key, head, call.threshold, call.gain);
}

// Calls `work` with each tile of the keys and of the values that the block's queries see.
template <int SIZE, typename Work>
INLINE void for_keys(const Call& call, const Block& block, Work work) {
    __shared__ Tile<SIZE> keys[2], values[2];
    const int shared = block.head / (unsigned(call.q.cols) / unsigned(call.k.cols)), end = block.end();
    const Strip k = block.strip(call.k, shared, block.others), v = block.strip(call.v, shared, block.others);
    int first = block.from(block.first);
    keys[0].fetch(k, first), values[0].fetch(v, first);
    for (int slot = 0; first < end; first += Tile<SIZE>::ROWS, slot ^= 1) {
        end_copies();
        __syncthreads();
        const int next = first + Tile<SIZE>::ROWS;
        if (next < end) keys[slot ^ 1].fetch(k, next), values[slot ^ 1].fetch(v, next);
        work(keys[slot], values[slot], first);
    }
}

template <int SIZE>
INLINE void forward(const Call& call) {
    constexpr int COUNT = Tile<SIZE>::ROWS;
    const Block block(call, false);
    const Mask masks[2] = {mask(call, block, block.head, block.row(0)), mask(call, block, block.head, block.row(1))};
    const float scale = call.scale * LOG2_E;
    Left<SIZE> q;
    read<SIZE>(q, block, block.strip(call.q, block.head, block.len));
    Sums<SIZE> y = {};
    // Finite, since a row may see nothing in its first tile.
    float largest[2] = {-1e38f, -1e38f}, total[2] = {};
    for_keys<SIZE>(call, block, [&](const Tile<SIZE>& keys, const Tile<SIZE>& values, int first) {
        Sums<COUNT> weights = {};
        keys.template across<COUNT>(weights, q, 0);
        hide<COUNT>(weights, block, first);
        UPTO(half, 2) {
            float top = -INFINITY;
            UPTO(j, COUNT / 8) top = fmaxf(top, fmaxf(weights[j][2 * half], weights[j][2 * half + 1]));
            top = fmaxf(largest[half], over_row(top, Larger()) * scale);
            const float shrink = power_of_two(largest[half] - top);
            largest[half] = top, total[half] *= shrink;
            UPTO(i, SIZE / 8) UPTO(n, 2) y[i][2 * half + n] *= shrink;
            UPTO(j, COUNT / 8) UPTO(n, 2) {
                float& weight = weights[j][2 * half + n];
                total[half] += weight = power_of_two(weight * scale - top);
            }
        }
        if (call.keys.data) UPTO(j, COUNT / 8) UPTO(n, 4) weights[j][n] *= masks[n / 2].at(first + column(j) + n % 2);
        values.template weigh<COUNT>(y, weights, 0);
    });
    UPTO(half, 2) {
        total[half] = over_row(total[half], Plus());
        if (threadIdx.x % 4 == 0 && block.row(half) < block.len) {
            *row_stats(call, block.head, block.start + block.row(half)) = {largest[half] + log2f(total[half]), 0.0f};
        }
    }
    write<SIZE>(block.strip(call.y, block.head, block.len), block, y, 1.0f / total[0], 1.0f / total[1]);
}

// The queries' gradient. It also fills in each `delta`.
template <int SIZE>
INLINE void back_to_queries(const Call& call) {
    constexpr int COUNT = 32;
    const Block block(call, false);
    const Mask masks[2] = {mask(call, block, block.head, block.row(0)), mask(call, block, block.head, block.row(1))};
    const float scale = call.scale * LOG2_E;
    Left<SIZE> q, dy, y;
    read<SIZE>(dy, block, block.strip(call.dy, block.head, block.len));
    read<SIZE>(y, block, block.strip(call.y, block.head, block.len));
    read<SIZE>(q, block, block.strip(call.q, block.head, block.len));
    RowStats stats[2] = {};
    UPTO(i, SIZE / 16) UPTO(n, 4) UPTO(side, 2) stats[n % 2].delta += of_pair(y[i][n], side) * of_pair(dy[i][n], side);
    UPTO(half, 2) {
        stats[half].delta = over_row(stats[half].delta, Plus());
        if (block.row(half) >= block.len) continue;
        RowStats* kept = row_stats(call, block.head, block.start + block.row(half));
        stats[half].logsumexp = kept->logsumexp;
        if (threadIdx.x % 4 == 0) kept->delta = stats[half].delta;
    }
    Sums<SIZE> dq = {};
    for_keys<SIZE>(call, block, [&](const Tile<SIZE>& keys, const Tile<SIZE>& values, int first) {
        UPTO(part, Tile<SIZE>::ROWS / COUNT) {
            const int within = part * COUNT;
            Sums<COUNT> scores = {}, slopes = {};
            keys.template across<COUNT>(scores, q, within);
            values.template across<COUNT>(slopes, dy, within);
            hide<COUNT>(scores, block, first + within);
            if (call.keys.data) UPTO(j, COUNT / 8) UPTO(n, 4) {
                slopes[j][n] *= masks[n / 2].at(first + within + column(j) + n % 2);
            }
            UPTO(j, COUNT / 8) UPTO(n, 4) {
                const RowStats& of = stats[n / 2];
                slopes[j][n] = power_of_two(scores[j][n] * scale - of.logsumexp) * (slopes[j][n] - of.delta);
            }
            keys.template weigh<COUNT>(dq, slopes, within);
        }
    });
    write<SIZE>(block.strip(call.dq, block.head, block.len), block, dq, call.scale, call.scale);
}

// The gradients of the keys and the values, from all heads of queries that share them.
template <int SIZE>
INLINE void back_to_keys(const Call& call) {
    constexpr int ROWS = Tile<SIZE>::ROWS, COUNT = ROWS / 2;
    __shared__ Tile<SIZE> queries[2], dys[2];
    __shared__ RowStats stats[2][ROWS];
    __shared__ Mask masks[2][ROWS];
    const Block block(call, true);
    const int group = unsigned(call.q.cols) / unsigned(call.k.cols), begin = block.from(block.first), end = block.end();
    const float scale = call.scale * LOG2_E;
    auto fetch = [&](int slot, int member, int first) {
        const int head = block.head * group + member, row = first + threadIdx.x;
        queries[slot].fetch(block.strip(call.q, head, block.len), first);
        dys[slot].fetch(block.strip(call.dy, head, block.len), first);
        if (threadIdx.x >= ROWS) return;
        const bool is_there = row < block.len;
        begin_copy<8>(&stats[slot][threadIdx.x], row_stats(call, head, block.start + (is_there ? row : 0)), is_there);
        if (call.keys.data) masks[slot][threadIdx.x] = mask(call, block, head, row);
    };
    fetch(0, 0, begin);
    Left<SIZE> k, v;
    read<SIZE>(k, block, block.strip(call.k, block.head, block.len));
    read<SIZE>(v, block, block.strip(call.v, block.head, block.len));
    Sums<SIZE> dk = {}, dv = {};
    for (int slot = 0, member = 0, next = begin; member < group; slot ^= 1) {
        end_copies();
        __syncthreads();
        const int first = next;
        if ((next += ROWS) >= end) next = begin, ++member;
        if (member < group) fetch(slot ^ 1, member, next);
        UPTO(part, ROWS / COUNT) {
            const int within = part * COUNT;
            Sums<COUNT> weights = {}, slopes = {};
            queries[slot].template across<COUNT>(weights, k, within);
            dys[slot].template across<COUNT>(slopes, v, within);
            hide<COUNT>(weights, block, first + within);
            auto finish = [&](auto keep) {
                UPTO(j, COUNT / 8) UPTO(n, 4) {
                    const int query = within + column(j) + n % 2;
                    const RowStats of = stats[slot][query];
                    const float weight = power_of_two(weights[j][n] * scale - of.logsumexp), kept = keep(query, n / 2);
                    weights[j][n] = weight * kept;
                    slopes[j][n] = weight * (slopes[j][n] * kept - of.delta);
                }
            };
            if (call.keys.data) {
                finish([&](int query, int half) { return masks[slot][query].at(block.row(half)); });
            } else {
                finish([](int, int) { return 1.0f; });
            }
            dys[slot].template weigh<COUNT>(dv, weights, within);
            queries[slot].template weigh<COUNT>(dk, slopes, within);
        }
    }
    write<SIZE>(block.strip(call.dk, block.head, block.len), block, dk, call.scale, call.scale);
    write<SIZE>(block.strip(call.dv, block.head, block.len), block, dv, 1.0f, 1.0f);
}

}  // namespace attention

// For heads of up to SIZE values. BLOCKS of them have to fit in one multiprocessor's registers.
#define ATTENTION(name, SIZE, BLOCKS)                                                                              \
    KERNEL __launch_bounds__(attention::THREADS, BLOCKS) attention_##name##_##SIZE(                                \
        View q, View k, View v, View y, View logsumexp, View blocks, View keys, View dy, View dq, View dk, View dv,    \
        Int size, Int past, Int behind, Int ahead, float scale, Int layer_key, Int threshold, float gain) {            \
        attention::name<SIZE>(                                                                                     \
            {q, k, v, y, logsumexp, blocks, keys, dy, dq, dk, dv, size, past, behind, ahead, scale, layer_key, threshold, gain}); \
    }

ATTENTION(forward, 64, 4)
ATTENTION(forward, 128, 3)
ATTENTION(back_to_queries, 64, 3)
ATTENTION(back_to_queries, 128, 2)
ATTENTION(back_to_keys, 64, 3)
ATTENTION(back_to_keys, 128, 2)
