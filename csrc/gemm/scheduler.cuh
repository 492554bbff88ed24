// Which part of a dense product a CTA, and a warp in it, works on. moe/scheduler.cuh has the scheduler for experts.
#pragma once

#include "common/ptx.cuh"
#include "gemm/params.h"

namespace humming {

// A consumer's place in its CTA.
struct Consumer {
  int row_block, k_slice;

  HUMMING_DEVICE Consumer(const TileParams& tile, int index, bool can_slice_k) {
    k_slice = !can_slice_k ? 0 : index * tile.row_blocks_reciprocal >> 8;
    row_block = index - k_slice * tile.row_blocks;
  }

  // A stage of weights is [row block][k slice] packed tiles.
  HUMMING_DEVICE int packed_tile_at(const GemmParams& p) const {
    return (row_block * p.tile.k_slices + k_slice) * p.weight.codec.tile_bytes;
  }
};

// One of the four MMA tiles of 16 rows that make up a consumer's accumulator.
struct WarpTile : Consumer {
  uint32_t mma_tile;

  template <class Tile>
  HUMMING_DEVICE int first_row(const Tile& tile) const {
    return (tile.first_row_block() + row_block) * kBlockRows + int(mma_tile) * kMmaRows;
  }
};

// A scheduler that a whole warp runs can keep its values in uniform registers.
enum class Caller { kWarp, kOneLane };

// Iterates over a CTA's tiles. Every warp role runs its own copy.
template <bool kPersistent>
class DenseScheduler {
 public:
  static constexpr bool kHasRoutes = false;

  HUMMING_DEVICE explicit DenseScheduler(const GemmParams& p, Caller caller = Caller::kWarp)
      : p_(p), schedule_(p.schedule), caller_(caller), index_(min(int(blockIdx.x), schedule_.ctas - 1)) {
    locate();
  }

  HUMMING_DEVICE bool is_valid() const { return index_ >= 0; }

  HUMMING_DEVICE void advance() {
    const int next = index_ + schedule_.ctas;
    index_ = kPersistent && next < schedule_.n_tiles * schedule_.m_tiles ? next : -1;
    if (is_valid()) locate();
  }

  HUMMING_DEVICE int split_index() const { return schedule_.splits > 1 ? blockIdx.y : 0; }
  HUMMING_DEVICE int first_k_block() const { return schedule_.splits > 1 ? blockIdx.y * schedule_.split_k_blocks : 0; }
  HUMMING_DEVICE int end_k_block() const { return min(first_k_block() + schedule_.split_k_blocks, p_.weight.k_blocks); }

  HUMMING_DEVICE int expert() const { return 0; }
  HUMMING_DEVICE int first_row_block() const { return first_row_block_; }
  HUMMING_DEVICE int first_token() const { return first_token_; }
  HUMMING_DEVICE int tokens() const { return p_.tile.tokens; }
  HUMMING_DEVICE int scale_row(int token) const { return first_token_ + token; }
  HUMMING_DEVICE bool reads_weights_once() const { return schedule_.m_tiles == 1; }

  // Some outputs are computed twice, to the same bits: the last M tile overlaps the one before it, and surplus CTAs
  // repeat a tile. Each output has exactly one owner. This tile owns its tokens from the returned one on.
  HUMMING_DEVICE int first_owned_token() const {
    return int(blockIdx.x) < schedule_.ctas ? round_up(first_token_, tokens()) : first_token_ + tokens();
  }

 private:
  // Tiles run down all the rows for one rasterization group after another, so that its activations stay in L2.
  HUMMING_DEVICE void locate() {
    const uint32_t index = index_;
    int n_tile = index, m_tile = 0;
    if (schedule_.m_tiles > 1) {
      const uint32_t group_start = index / (schedule_.raster_group * schedule_.n_tiles) * schedule_.raster_group;
      const uint32_t within = index - group_start * schedule_.n_tiles;
      const uint32_t width = min(schedule_.raster_group, schedule_.m_tiles - group_start);
      n_tile = within / width;
      m_tile = group_start + within % width;
    }
    if (p_.tile.multicast > 1) n_tile = n_tile * p_.tile.multicast + blockIdx.y;
    first_row_block_ = n_tile * p_.tile.row_blocks;
    first_token_ = min(m_tile * tokens(), p_.x.m - tokens());
    if (kPersistent && caller_ == Caller::kWarp) {
      first_row_block_ = ptx::uniform(first_row_block_);
      first_token_ = ptx::uniform(first_token_);
    }
  }

  const GemmParams& p_;
  const ScheduleParams& schedule_;
  const Caller caller_;
  int index_, first_row_block_, first_token_;
};

}  // namespace humming
