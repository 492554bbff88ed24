// The usual case of unpack.h's Dequantize, at the speed of memory and to the same bits: 16-bit results in the packed
// order of columns. A CTA takes one packed tile, and each warp one of its MMA tiles.
#pragma once

#include "common/lanes.cuh"
#include "quant/unpack.h"

namespace humming {

constexpr int kDequantizeThreads = 32 * kBlockRows / kMmaRows;
constexpr int kDequantizeRun = 4;  // columns that a lane stores at once, and so K must be a multiple of this

// Turing can hold a bfloat16 weight, although it has no instruction for the type.
template <FloatType kType>
HUMMING_DEVICE uint32_t encode_pair(float low, float high) {
  if constexpr (ptx::kHasType<kType>) return ptx::Pair<kType>::round(low, high);
  return encode_half(kType, low) | encode_half(kType, high) << 16;
}

template <int kBits, bool kBytes>
__global__ void __launch_bounds__(kDequantizeThreads) dequantize_tiles(const __grid_constant__ DequantizePass p) {
  constexpr int kMostGroups = kBlockK / 16;
  __shared__ float meanings[1 << kBits];
  __shared__ float2 groups[kMostGroups][kBlockRows];                   // the zero point and the scale
  __shared__ uint2 results[kBlockRows][kBlockK / kDequantizeRun + 1];  // The padding avoids bank conflicts.

  const PackedSource& source = p.source;
  const int first_row = blockIdx.x / source.shape.k_blocks * kBlockRows;
  const int first_column = blockIdx.x % source.shape.k_blocks * kBlockK;
  const int lane = ptx::lane_index(), t = lane % 4, warp_row = threadIdx.x / 32 * kMmaRows,
            even_row = warp_row + lane / 4 * 2;

  // Load the codes, and decode what all of them share.
  using Lane = PackedSource::LaneCodes<kBits, kBytes>;
  Lane halves[] = {{source, first_row + even_row, first_column, t},
                   {source, first_row + even_row, first_column + kHalfK, t}};
  for (uint32_t code = threadIdx.x; code < 1 << kBits; code += kDequantizeThreads) {
    meanings[code] = source.format.is_float() ? weight_minifloat(source.format).decode(code) : code;
  }
  const int group_shift = __ffs(source.layout.group) - 1;
  for (int i = threadIdx.x; i < kBlockRows * kBlockK >> group_shift; i += kDequantizeThreads) {
    const int group = i / kBlockRows, row = first_row + i % kBlockRows, column = first_column + (group << group_shift);
    groups[group][i % kBlockRows] = {source.zero(row, column), source.scale(row, column)};
  }
  const float seconds[] = {source.second_scale(first_row + even_row), source.second_scale(first_row + even_row + 1)};
  __syncthreads();

  // Decode the lane's columns into shared memory.
  with_index<2>(int(p.result_type), [&](auto type) {
#pragma unroll
    for (int i = 0; i < 2 * kMostGroups; ++i) {
      const int odd = i % 2, run = i / 2 % 4, half = i / 8, row = even_row + odd;
      halves[half].odd = odd;
      const float2 group = groups[(half * kHalfK + 16 * run) >> group_shift][row];
      const auto value = [&](int index) {
        return (meanings[halves[half].code(lane_column(kBytes, 0, index))] - group.x) * group.y * seconds[odd];
      };
#pragma unroll
      for (int index = 4 * run; index < 4 * run + 4; index += 2) {
        const int column = half * kHalfK + lane_column(kBytes, t, index);
        reinterpret_cast<uint32_t*>(results[row])[column / 2] =
            encode_pair<FloatType(type.value)>(value(index), value(index + 1));
      }
    }
  });
  __syncwarp();

  // Store whole rows.
  const int column = first_column + kDequantizeRun * lane;
  if (column >= source.shape.k) return;
  uint16_t* to = static_cast<uint16_t*>(p.result) + int64_t{first_row + warp_row} * source.shape.k + column;
#pragma unroll
  for (int i = 0; i < kMmaRows; ++i, to += source.shape.k) {
    if (first_row + warp_row + i < source.shape.n) *reinterpret_cast<uint2*>(to) = results[warp_row + i][lane];
  }
}

}  // namespace humming
