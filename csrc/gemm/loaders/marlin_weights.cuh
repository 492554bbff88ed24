// The weight loader for Marlin's layout; packed_weights.cuh explains its parts. A stage holds a box of each plane in
// turn, as [row block][line]. Lines past a plane's end are zeros.
//
// The caller may just have written these weights, so nothing is loaded before the PDL wait.
#pragma once

#include "gemm/loaders/packed_weights.cuh"
#include "quant/dequantizer_marlin.cuh"

namespace humming {

template <FloatType kType, CodecKind kKind, int kBits, int kGroup, int kSpread, bool kUneven>
struct MarlinWeightLoader {
  using Dequantizer = MarlinDequantizer<kType, kKind, kBits, kGroup, kSpread, kUneven>;
  static constexpr bool kCanFuse = false;  // Marlin's calls have no fused form.
  using TmaMaps = MarlinTmaMaps;
  template <class Base>
  using Params = WithMarlin<Base>;

  // The distance from a consumer's codes to its part of another plane's box.
  static HUMMING_DEVICE int plane_at(const GemmParams& p, const MarlinPlane& plane, Consumer consumer) {
    const int line = consumer.row_block * plane.box_lines + consumer.k_slice * plane.k_block_lines;
    return plane.stage_at + line * plane.block_bytes - consumer.packed_tile_at(p);
  }

  template <class Scheduler, class KernelParams>
  static HUMMING_DEVICE Dequantizer make_dequantizer(const KernelParams& p, const WarpTile& warp) {
    MarlinPlaces places{plane_at(p, p.marlin.planes[1], warp), plane_at(p, p.marlin.planes[2], warp)};
    if constexpr (kUneven) {  // These kernels are not persistent, so they have one tile.
      const Scheduler tile(p);
      const int row_block = min(tile.first_row_block() + warp.row_block, p.weight.row_blocks - 1);
      places.scales = static_cast<const uint32_t*>(p.marlin.tensors.scales) + row_block * kRowPairs;
      places.group_index = p.marlin.tensors.group_index;
      places.line_words = p.weight.n / 2;
      places.groups = p.marlin.tensors.groups;
      places.column = (tile.first_k_block() + warp.k_slice) * kBlockK;
      places.column_step = p.tile.k_slices * kBlockK;
      places.k = p.marlin.planes[0].lines * kLineColumns;
    }
    return {p.weight.codec, int(warp.mma_tile), places};
  }

  template <class Scheduler, class KernelParams>
  static HUMMING_DEVICE void produce(const KernelParams& p, const TmaMaps& tma) {
    WeightPipeline pipeline(p.shared.weights);
#pragma unroll
    for (int i = 0; i < kMarlinPlanes; ++i) {
      if (p.marlin.planes[i].data) ptx::prefetch_tensor_map(tma.planes + i);
    }
    ptx::pdl_wait();
    ptx::pdl_trigger();
    for (Scheduler tile(p, Caller::kOneLane); tile.is_valid(); tile.advance()) {
      const uint64_t policy = ptx::cache_policy(tile.reads_weights_once());
#pragma unroll 1
      for (int k_block = tile.first_k_block(); k_block < tile.end_k_block(); k_block += p.tile.k_slices) {
        pipeline.wait_until_empty();
        ptx::arrive_expect_tx(pipeline.full_barrier(), p.marlin.box_bytes);
#pragma unroll
        for (int i = 0; i < kMarlinPlanes; ++i) {
          const MarlinPlane& plane = p.marlin.planes[i];
          const ptx::Corner corner{k_block * plane.k_block_lines, tile.first_row_block(), tile.expert()};
          const uint32_t to = pipeline.data() + plane.stage_at;
          if (plane.data) ptx::tma_load(to, tma.planes + i, corner, pipeline.full_barrier(), policy);
        }
        pipeline.advance();
      }
    }
  }

  // Both warps of a consumer copy codes. Then the first takes the scales, and the second the zero points.
  class Copier {
   public:
    template <class KernelParams, class Tile>
    HUMMING_DEVICE Copier(const KernelParams& p, const Tile& tile, Consumer consumer)
        : weight_(p.weight), code_plane_(p.marlin.planes[0]), table_(p.marlin.planes[1 + ptx::warp_index() % 2]) {
      const int row_block = min(tile.first_row_block() + consumer.row_block, weight_.row_blocks - 1);
      const auto address = [&](const MarlinPlane& plane, int line, int within) {
        const int64_t in_stack = int64_t{tile.expert()} * plane.lines + line;
        return plane.data + (in_stack * weight_.row_blocks + row_block) * plane.block_bytes + within;
      };
      const int code_at = threadIdx.x % kMmaConsumerThreads * 16, table_at = ptx::lane_index() * 16;
      codes_ = address(code_plane_, code_at / kCodeLineBytes, code_at % kCodeLineBytes);
      const int lines = table_.k_block_lines ? table_.k_block_lines : consumer.k_slice == 0;
      if (table_at < lines * table_.block_bytes) {
        table_line_ = table_at / table_.block_bytes;
        table_at_ = plane_at(p, table_, consumer) + table_at;
        tables_ = address(table_, table_line_, table_at % table_.block_bytes);
      }
      ptx::pdl_wait();
    }

    HUMMING_DEVICE void copy(uint32_t stage, int k_block) const {
      constexpr int kRoundBytes = 16 * kMmaConsumerThreads, kRoundLines = kRoundBytes / kCodeLineBytes;
      const uint32_t to = stage + threadIdx.x % kMmaConsumerThreads * 16, stride = weight_.row_blocks * kCodeLineBytes;
#pragma unroll
      for (int i = 0; i < Dequantizer::kFragments / kRoundLines; ++i) {
        const int line = k_block * Dequantizer::kFragments + i * kRoundLines;
        ptx::cp_async_16(to + i * kRoundBytes, ptx::row_address(codes_, line, stride), line >= code_plane_.lines);
      }
      const int line = k_block * table_.k_block_lines;
      ptx::cp_async_16(stage + table_at_, ptx::row_address(tables_, line, weight_.row_blocks * table_.block_bytes),
                       line + table_line_ >= table_.lines, table_line_ >= 0);
    }

   private:
    static constexpr int kCodeLineBytes = Dequantizer::kCodeBytes / Dequantizer::kFragments;

    const WeightParams& weight_;
    const MarlinPlane &code_plane_, &table_;
    const char *codes_, *tables_ = nullptr;
    int table_line_ = -1, table_at_ = 0;
  };

  static HUMMING_DEVICE int lane_row(int first_row) {
    const MarlinPair<kSpread> pair(uint32_t(first_row) % kBlockRows / kMmaRows);
    return (first_row & -kBlockRows) + pair.tile * kMmaRows + pair.g + pair.g % 2 * 7;
  }

  // A lane has multiplied two rows that are 8 apart, and its partner the two after them. They swap half of their
  // values.
  template <int kValues>
  static HUMMING_DEVICE void pair_rows(float (&values)[kValues]) {
    const bool takes_later = ptx::lane_index() & 4 * kSpread;
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      float &first = values[i / 2 * 4 + i % 2], &later = values[i / 2 * 4 + i % 2 + 2];
      const float received = __shfl_xor_sync(~0u, takes_later ? first : later, 4 * kSpread);
      first = takes_later ? received : first;
      later = takes_later ? later : received;
    }
  }

  class RowTerms {
   public:
    template <class KernelParams>
    static HUMMING_DEVICE void prefetch(const KernelParams& p, int expert, int first_row) {
      if (first_row >= p.weight.n) return;
      if (p.marlin.row_scales) ptx::prefetch(p.marlin.row_scales + int64_t{expert} * p.weight.n + first_row);
      if (p.weight.bias) ptx::prefetch(expert_bias(p.weight, expert) + first_row);
    }

    template <class KernelParams>
    HUMMING_DEVICE RowTerms(const KernelParams& p, int expert, int first_row)
        : codec_(p.weight.codec), tensors_(p.marlin.tensors) {
      const int place = marlin_channel_place(min(lane_row(first_row), p.weight.n - 2));
      if constexpr (kKind == CodecKind::kNvfp4) {
        const void* from = tensors_.global_scale;
        scales_ = tensors_.global_type == FloatType::kFloat32 ? __ldcg(static_cast<const uint32_t*>(from) + expert)
                                                              : __ldcg(static_cast<const uint16_t*>(from) + expert);
      } else if (p.marlin.row_scales) {
        scales_ = __ldcg(reinterpret_cast<const uint32_t*>(p.marlin.row_scales + int64_t{expert} * p.weight.n + place));
      }
      if (p.weight.bias) {
        biases_[0] = __ldcg(expert_bias(p.weight, expert) + place);
        biases_[1] = __ldcg(expert_bias(p.weight, expert) + place + 1);
      }
    }

    HUMMING_DEVICE float factor(int odd) const {
      const float gain = codec_.row_gain[0];
      if (kKind != CodecKind::kNvfp4) return gain * widen(kType, scales_ >> 16 * odd);
      return gain * (tensors_.global_type == kType ? widen(kType, scales_) : __uint_as_float(scales_));
    }
    HUMMING_DEVICE float offset(int) const { return 0; }
    HUMMING_DEVICE float bias(int odd) const { return widen(kType, biases_[odd]); }

   private:
    const CodecParams& codec_;
    const MarlinTensors& tensors_;
    uint32_t scales_ = power_of_two_pair(kType, 0);
    uint16_t biases_[2] = {};
  };
};

}  // namespace humming
