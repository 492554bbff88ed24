// A *source* is all that a kernel does differently for each layout of weights: it loads them, makes their reader, and
// gives the epilogue their rows' terms. This one is for our own layout; marlin_source.cuh has the other.
#pragma once

#include <cuda.h>

#include "common/lanes.cuh"
#include "common/ring.cuh"
#include "gemm/instances.h"
#include "gemm/scheduler.cuh"

namespace humming {

template <class WeightReader>
struct PackedSource {
  using Reader = WeightReader;
  static constexpr int kMaps = 0;

  template <class Tiles>
  static HUMMING_DEVICE Reader make_reader(const GemmParams& p, Team, int row_tile) {
    return {p.codec, row_tile};
  }

  // Past the weight's end, the last block is read again and nothing is stored.
  static HUMMING_DEVICE const char* slot_address(const GemmParams& p, int expert, int block, int step) {
    const int64_t row_block = int64_t{expert} * p.row_blocks + min(block, p.row_blocks - 1);
    return p.slots + (row_block * p.k_steps + step) * p.codec.slot_bytes;
  }

  // Fills the wgmma kernel's ring, from one lane. Row groups past the weight's end get nothing, and store nothing.
  template <class Tiles>
  static HUMMING_DEVICE void produce(const typename Tiles::Params& p, const CUtensorMap*) {
    const int group_bytes = p.k_groups * p.codec.slot_bytes;
    const int64_t block_bytes = int64_t{p.k_steps} * p.codec.slot_bytes;
    WeightRing ring(p.weight_ring);
    FirstLap first_lap(p.weight_ring.stages, p.stage_cycles);
    for (Tiles tiles(p, Walker::kLane); tiles.has_tile(); tiles.advance()) {
      const uint64_t policy = ptx::cache_policy(tiles.reads_weights_once());
      const int groups = max(min(p.row_groups, p.row_blocks - tiles.first_block()), 1);
      const char* first = slot_address(p, tiles.expert(), tiles.first_block(), tiles.first_step());
#pragma unroll 1
      for (int left = (tiles.end_step() - tiles.first_step()) * p.codec.slot_bytes; left > 0; left -= group_bytes) {
        const int bytes = min(left, group_bytes);
        const char* from = first;
        uint32_t to = ring.data();
        first_lap.wait_for_turn();
        ring.wait_until_empty();
        ptx::arrive_expecting(ring.full_barrier(), groups * bytes);
#pragma unroll
        for (int group = 0; group < kMaxTeams; ++group, from += block_bytes, to += group_bytes) {
          ptx::copy_bulk(to, from, bytes, ring.full_barrier(), policy);
          if (group + 1 == groups) break;
        }
        first += group_bytes, ring.advance();
        if (left == p.handover_bytes) ptx::start_next_kernel();
      }
    }
  }

  // A team of the mma.sync kernel fetching its slots, one after another.
  class Copier {
   public:
    template <class Tiles>
    HUMMING_DEVICE Copier(const GemmParams& p, const Tiles& tiles, Team team)
        : p_(p),
          from_(
              slot_address(p, tiles.expert(), tiles.first_block() + team.row_group, tiles.first_step() + team.k_group) +
              threadIdx.x % kMmaTeamThreads * 16) {}

    HUMMING_DEVICE void copy(uint32_t slot, int /* step */) {
      constexpr int kCodeBytes = Reader::kCodeBytes, kMostTableBytes = Reader::kBytes ? 3072 : 2048;
      const int mine = threadIdx.x % kMmaTeamThreads * 16;
#pragma unroll
      for (int at = 0; at < kCodeBytes + kMostTableBytes; at += 16 * kMmaTeamThreads) {
        if (at < kCodeBytes || at + mine < p_.codec.slot_bytes) ptx::copy_16_bytes(slot + mine + at, from_ + at);
      }
      from_ += p_.k_groups * p_.codec.slot_bytes;
    }

   private:
    const GemmParams& p_;
    const char* from_;
  };

  // What a lane's two rows contribute: y = (sum * factor + offset) * the token's scale + bias. The constructor only
  // begins the loads, so it can come well before their use.
  class RowTerms {
   public:
    // Brings what the constructor loads into L2. Holding it in registers through the main loop would cost too many.
    template <class Tiles>
    static HUMMING_DEVICE void prefetch(const GemmParams& p, const Tiles& tiles, int first_row) {
      if (first_row >= p.n) return;
      ptx::prefetch(tiles.tables() + first_row + ptx::lane_index() % kTileRows);
      if (p.bias) ptx::prefetch(tiles.bias() + first_row);
    }

    // Makes a lane's sums those of `row` and the next, as they already are.
    template <int kSums>
    static HUMMING_DEVICE void pair_rows(float (&)[kSums]) {}

    template <class Tiles>
    HUMMING_DEVICE RowTerms(const GemmParams& p, const Tiles& tiles, int first_row)
        : row(first_row + ptx::lane_index() / 4 * 2), p_(p) {
      const int padded_n = p.row_blocks * kBlockRows;
      const float* table = tiles.tables() + uint32_t(min(row, padded_n - 2));
      factors_ = __ldcg(reinterpret_cast<const float2*>(table));
      if (p.bias) {
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) biases_[odd] = row + odd < p.n ? __ldcg(tiles.bias() + row + odd) : 0;
      }
      if (Reader::kBytes && p.input.zero_point) {
        const float2 sums = __ldcg(reinterpret_cast<const float2*>(table + kWeightSum * padded_n));
        const float zero = __ldcg(p.x_zero_point);
        offsets_ = {-zero * sums.x, -zero * sums.y};
      }
    }

    HUMMING_DEVICE float factor(int odd) const { return (odd ? factors_.y : factors_.x) * p_.codec.row_gain[odd]; }
    HUMMING_DEVICE float offset(int odd) const { return odd ? offsets_.y : offsets_.x; }
    HUMMING_DEVICE float bias(int odd) const { return widen(Reader::dtype(p_.codec), biases_[odd]); }

    const int row;

   private:
    const GemmParams& p_;
    float2 factors_, offsets_ = {};
    uint16_t biases_[2] = {};
  };
};

}  // namespace humming
