// A warp's outputs, through shared memory and the copy engine. The warp goes on to its next tile
// while they leave, and the engine cuts them at the edges of D.
#pragma once
#include "gemm/wgmma_shared.cuh"

INLINE void store_matrices(const uint4* row, const u32 (&words)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// `y` is a lane's share of the piece. The chunks of each row are under the 128-byte swizzle.
template <class T>
INLINE void fill_piece(Piece& piece, const float* y) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int group = 0; group < 4; ++group) {
        if constexpr (is_same<T, F32>) {
            UNROLL
            for (int half = 0; half < 2; ++half) {
                const float* pair = y + 4 * group + 2 * half;
                uint4* chunk =
                    &piece.rows[lane_row() + 8 * half][(2 * group + lane % 4 / 2) ^ lane_row()];
                reinterpret_cast<uint2*>(chunk)[lane % 2] = {canonical_bits(pair[0]),
                                                             canonical_bits(pair[1])};
            }
        } else {
            u32 words[4];
            UNROLL
            for (int i = 0; i < 4; ++i)
                words[i] = narrow_pair<T>(y[8 * group + 2 * i], y[8 * group + 2 * i + 1]);
            store_matrices(&piece.rows[lane % 16][(2 * group + lane / 16) ^ lane % 8], words);
        }
    }
}

// `top` and `left` count from the corner of D.
template <class T, int COLS>
INLINE void store_by_pieces(const Fragment<COLS>& y, const WgmmaArgs& args, Shared& shared,
                            u32 warp, u32 plane, u32 top, u32 left) {
    constexpr int PIECE_COLS = sizeof(Piece::rows[0]) / T::BYTES;
    static_assert(COLS / PIECE_COLS % PIECES_PER_WARP == 0);
    const bool is_issuer = threadIdx.x % 32 == 0;
    UNROLL
    for (int i = 0; i < COLS / PIECE_COLS; ++i) {
        Piece& piece = shared.pieces[i % PIECES_PER_WARP][warp];
        if (is_issuer) wait_until_stores_have_read<PIECES_PER_WARP - 1>();
        __syncwarp();
        fill_piece<T>(piece, y.sums + i * PIECE_COLS / 2);
        fence_copy_engine();
        __syncwarp();
        if (is_issuer) {
            const u32 col = left + i * PIECE_COLS;
            if (col < args.product.n) store_box(args.maps[2], col, top, plane, &piece);
            commit_stores();
        }
    }
}
