// The source (see packed_source.cuh) for weights in Marlin's layout. A stage holds a box of each plane in turn, as
// [row group][line]. Lines past a plane's end are zeros.
//
// The caller may just have written these weights, so nothing is loaded before the previous kernel has ended.
#pragma once

#include <cuda.h>

#include "common/ring.cuh"
#include "gemm/instances.h"
#include "gemm/scheduler.cuh"
#include "quant/marlin_reader.cuh"

namespace humming {

template <FloatType kType, CodecKind kKind, int kBits, int kSpan, int kSpread, bool kUneven>
struct MarlinSource {
  using Reader = MarlinReader<kType, kKind, kBits, kSpan, kSpread, kUneven>;
  static constexpr int kMaps = kMarlinPlanes;

  // From a team's codes to its part of another plane's box.
  static HUMMING_DEVICE int plane_at(const GemmParams& p, const MarlinPlane& plane, Team team) {
    const int line = team.row_group * plane.box_lines + team.k_group * plane.step_lines;
    return plane.stage_at + line * plane.block_bytes - team.slot_at(p);
  }

  template <class Tiles>
  static HUMMING_DEVICE Reader make_reader(const GemmParams& p, Team team, int row_tile) {
    MarlinPlaces places{plane_at(p, p.marlin.planes[1], team), plane_at(p, p.marlin.planes[2], team)};
    if constexpr (kUneven) {  // these kernels have one tile
      const Tiles tiles(p);
      const MarlinTensors& tensors = p.marlin.tensors;
      const int block = min(tiles.first_block() + team.row_group, p.row_blocks - 1);
      places.scales = static_cast<const uint32_t*>(tensors.scales) + block * kRowPairs;
      places.group_index = tensors.group_index, places.line_words = p.n / 2, places.groups = tensors.groups;
      places.column = (tiles.first_step() + team.k_group) * kStepK, places.column_step = p.k_groups * kStepK;
      places.k = p.marlin.planes[0].lines * kLineColumns;
    }
    return {p.codec, row_tile, places};
  }

  template <class Tiles>
  static HUMMING_DEVICE void produce(const typename Tiles::Params& p, const CUtensorMap* maps) {
    WeightRing ring(p.weight_ring);
#pragma unroll
    for (int i = 0; i < kMarlinPlanes; ++i) {
      if (p.marlin.planes[i].data) ptx::prefetch_tensor_map(maps + i);
    }
    ptx::wait_for_previous_kernel(), ptx::start_next_kernel();
    for (Tiles tiles(p, Walker::kLane); tiles.has_tile(); tiles.advance()) {
      const uint64_t policy = ptx::cache_policy(tiles.reads_weights_once());
#pragma unroll 1
      for (int step = tiles.first_step(); step < tiles.end_step(); step += p.k_groups, ring.advance()) {
        ring.wait_until_empty();
        ptx::arrive_expecting(ring.full_barrier(), p.marlin.box_bytes);
#pragma unroll
        for (int i = 0; i < kMarlinPlanes; ++i) {
          const MarlinPlane& plane = p.marlin.planes[i];
          const ptx::Corner corner{step * plane.step_lines, tiles.first_block(), tiles.expert()};
          if (plane.data) ptx::copy_box(ring.data() + plane.stage_at, maps + i, corner, ring.full_barrier(), policy);
        }
      }
    }
  }

  // Both warps of a team copy codes. Then the first takes the scales and the second the zero points.
  class Copier {
   public:
    template <class Tiles>
    HUMMING_DEVICE Copier(const GemmParams& p, const Tiles& tiles, Team team)
        : p_(p), table_(p.marlin.planes[1 + ptx::warp_index() % 2]) {
      const int block = min(tiles.first_block() + team.row_group, p.row_blocks - 1);
      const auto address = [&](const MarlinPlane& plane, int line, int within) {
        const int64_t in_stack = int64_t{tiles.expert()} * plane.lines + line;
        return plane.data + (in_stack * p.row_blocks + block) * plane.block_bytes + within;
      };
      const int code_at = threadIdx.x % kMmaTeamThreads * 16, table_at = ptx::lane_index() * 16;
      codes_ = address(p.marlin.planes[0], code_at / kCodeLineBytes, code_at % kCodeLineBytes);
      const int lines = table_.step_lines ? table_.step_lines : team.k_group == 0;
      if (table_at < lines * table_.block_bytes) {
        table_line_ = table_at / table_.block_bytes, table_at_ = plane_at(p, table_, team) + table_at;
        tables_ = address(table_, table_line_, table_at % table_.block_bytes);
      }
      ptx::wait_for_previous_kernel();
    }

    HUMMING_DEVICE void copy(uint32_t slot, int step) const {
      constexpr int kRoundBytes = 16 * kMmaTeamThreads, kRoundLines = kRoundBytes / kCodeLineBytes;
      const uint32_t to = slot + threadIdx.x % kMmaTeamThreads * 16, stride = p_.row_blocks * kCodeLineBytes;
#pragma unroll
      for (int i = 0; i < Reader::kFragments / kRoundLines; ++i) {
        const int line = step * Reader::kFragments + i * kRoundLines;
        ptx::copy_16_bytes(to + i * kRoundBytes, ptx::row_address(codes_, line, stride),
                           line >= p_.marlin.planes[0].lines);
      }
      const int line = step * table_.step_lines;
      ptx::copy_16_bytes(slot + table_at_, ptx::row_address(tables_, line, p_.row_blocks * table_.block_bytes),
                         line + table_line_ >= table_.lines, table_line_ >= 0);
    }

   private:
    static constexpr int kCodeLineBytes = Reader::kCodeBytes / Reader::kFragments;

    const GemmParams& p_;
    const MarlinPlane& table_;
    const char *codes_, *tables_ = nullptr;
    int table_line_ = -1, table_at_ = 0;
  };

  class RowTerms {
   public:
    template <class Tiles>
    static HUMMING_DEVICE void prefetch(const GemmParams& p, const Tiles& tiles, int first_row) {
      if (first_row >= p.n) return;
      if (p.marlin.row_scales) ptx::prefetch(row_scales(p, tiles) + first_row);
      if (p.bias) ptx::prefetch(tiles.bias() + first_row);
    }

    // A lane has multiplied rows that are 8 apart, and its partner the two after them. Each takes two neighbours.
    template <int kSums>
    static HUMMING_DEVICE void pair_rows(float (&sums)[kSums]) {
      const bool takes_later = ptx::lane_index() & 4 * kSpread;
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        float &first = sums[i / 2 * 4 + i % 2], &later = sums[i / 2 * 4 + i % 2 + 2];
        const float received = __shfl_xor_sync(~0u, takes_later ? first : later, 4 * kSpread);
        first = takes_later ? received : first, later = takes_later ? later : received;
      }
    }

    template <class Tiles>
    HUMMING_DEVICE RowTerms(const GemmParams& p, const Tiles& tiles, int first_row) : row(row_of(first_row)), p_(p) {
      const int place = marlin_channel_place(min(row, p.n - 2));
      const MarlinTensors& tensors = p.marlin.tensors;
      if constexpr (kKind == CodecKind::kNvfp4) {
        const void* from = tensors.global_scale;
        scales_ = tensors.global_type == FloatType::kFloat32
                      ? __ldcg(static_cast<const uint32_t*>(from) + tiles.expert())
                      : __ldcg(static_cast<const uint16_t*>(from) + tiles.expert());
      } else if (p.marlin.row_scales) {
        scales_ = __ldcg(reinterpret_cast<const uint32_t*>(row_scales(p, tiles) + place));
      }
      if (p.bias) biases_[0] = __ldcg(tiles.bias() + place), biases_[1] = __ldcg(tiles.bias() + place + 1);
    }

    HUMMING_DEVICE float factor(int odd) const {
      const float gain = p_.codec.row_gain[0];
      if (kKind != CodecKind::kNvfp4) return gain * widen(kType, scales_ >> 16 * odd);
      return gain * (p_.marlin.tensors.global_type == kType ? widen(kType, scales_) : __uint_as_float(scales_));
    }
    HUMMING_DEVICE float offset(int) const { return 0; }
    HUMMING_DEVICE float bias(int odd) const { return widen(kType, biases_[odd]); }

    const int row;

   private:
    static HUMMING_DEVICE int row_of(int first_row) {
      const MarlinPair<kSpread> pair(uint32_t(first_row) % kBlockRows / kTileRows);
      return (first_row & -kBlockRows) + pair.tile * kTileRows + pair.g + pair.g % 2 * 7;
    }

    template <class Tiles>
    static HUMMING_DEVICE const uint16_t* row_scales(const GemmParams& p, const Tiles& tiles) {
      return p.marlin.row_scales + int64_t{tiles.expert()} * p.n;
    }

    const GemmParams& p_;
    uint32_t scales_ = power_of_two_pair(kType, 0);
    uint16_t biases_[2] = {};
  };
};

}  // namespace humming
