// Imitations of the instructions in src/engine/cuda/warps.cuh.

#pragma once

#include <cstdint>
#include <vector>

#include "threads.h"

inline void multiply(float (&sums)[4], const unsigned (&left)[4], unsigned right0, unsigned right1) {
    struct Part {
        float left[2][4], right[4];
    } own;
    for (int i = 0; i < 4; ++i) {
        auto value = [&](unsigned word) { return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16); };
        for (int half = 0; half < 2; ++half) own.left[half][i] = value(left[i / 2 * 2 + half]);
        own.right[i] = value(i / 2 ? right1 : right0);
    }
    const Part* parts = fibers::exchange(own);
    const unsigned lane = threadIdx.x % 32;
    for (int n = 0; n < 4; ++n) {
        const Part *row = parts + lane / 4 * 4, *col = parts + (lane % 4 * 2 + n % 2) * 4;
        float terms[4] = {};
        for (int other = 0; other < 4; ++other) {
            for (int i = 0; i < 4; ++i) terms[i] += row[other].left[n / 2][i] * col[other].right[i];
        }
        sums[n] += terms[0] + terms[1] + terms[2] + terms[3];
    }
}

template <bool TRANSPOSED>
void read_blocks(unsigned (&to)[4], const unsigned short* row) {
    struct Row {
        unsigned short values[8];
    };
    CHECK(reinterpret_cast<uintptr_t>(row) % 16 == 0);
    const Row* rows = fibers::exchange(*reinterpret_cast<const Row*>(row));
    const unsigned down = threadIdx.x % 32 / 4, across = threadIdx.x % 4 * 2;
    for (int block = 0; block < 4; ++block, rows += 8) {
        auto value = [&](int i) -> unsigned {
            return TRANSPOSED ? rows[across + i].values[down] : rows[down].values[across + i];
        };
        to[block] = value(0) | value(1) << 16;
    }
}

struct Copy {
    void* to;
    const void* from;
    size_t bytes;
};
static thread_local std::vector<Copy> copies[1024];

// Until the thread waits, there are NaNs.
template <int BYTES>
void begin_copy(void* to, const void* from, bool is_there) {
    CHECK(reinterpret_cast<uintptr_t>(to) % BYTES == 0 && reinterpret_cast<uintptr_t>(from) % BYTES == 0);
    static const char zeros[BYTES] = {};
    copies[threadIdx.x].push_back({std::memset(to, 0xff, BYTES), is_there ? from : zeros, BYTES});
}

inline void end_copies() {
    for (const Copy& copy : copies[threadIdx.x]) std::memcpy(copy.to, copy.from, copy.bytes);
    copies[threadIdx.x].clear();
}

inline float power_of_two(float x) { return exp2f(x); }
