// The instructions of Ampere and later that attention needs. tests/cuda/warps.h imitates them.
//
// A warp holds a matrix in blocks of 8 by 8. Of each, lane `l` has two neighbours in row `l / 4`,
// from column `l % 4 * 2` on: two floats, or two bf16 in one word.

#pragma once

// `sums` (16 by 8: upper block, lower block) += `left` (16 by 16: down, then across) times the
// transpose of `right` (8 by 16).
INLINE void multiply(float (&sums)[4], const unsigned (&left)[4], unsigned right0, unsigned right1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1));
}

INLINE unsigned in_shared(const void* address) { return __cvta_generic_to_shared(address); }

// Four blocks from shared memory, or the transpose of each. Lane `l` names row `l % 8` of block `l / 8`.
template <bool TRANSPOSED>
INLINE void read_blocks(unsigned (&to)[4], const unsigned short* row) {
    if (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(in_shared(row)) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(in_shared(row)) : "memory");
    }
}

// Begins to copy 8 or 16 aligned bytes to shared memory, or to write zeros there.
template <int BYTES>
INLINE void begin_copy(void* to, const void* from, bool is_there) {
    if (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(in_shared(to)), "l"(from), "r"(is_there ? 16 : 0) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                     :: "r"(in_shared(to)), "l"(from), "r"(is_there ? 8 : 0) : "memory");
    }
}

// Waits for this thread's copies.
INLINE void end_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
