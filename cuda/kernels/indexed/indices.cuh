// Where the index for a position points.
#pragma once
#include "common/basics.cuh"

INLINE u64 index_at(const IndexedArgs& args, u64 plane, u64 entry, u64 col) {
    const auto& strides = args.index_strides;
    return read<u64>(args.indices, plane * strides[0] + entry * strides[1] + col * strides[2]);
}
