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
template <bool kPersistent, bool kStreamK = false>
class DenseScheduler {
 public:
  static constexpr bool kHasRoutes = false;

  HUMMING_DEVICE explicit DenseScheduler(const GemmParams& p, Caller caller = Caller::kWarp)
      : p_(p), schedule_(p.schedule), caller_(caller), index_(min(int(blockIdx.x), schedule_.ctas - 1)) {
    locate();
  }

  HUMMING_DEVICE bool is_valid() const { return index_ >= 0; }

  HUMMING_DEVICE void advance() {
    const StreamKParams& stream = p_.stream_k;
    const int tiles = schedule_.n_tiles * schedule_.m_tiles;
    if (kStreamK && is_cut()) {  // A head is a CTA's last work. The indices of the tails follow those of the tiles.
      const int next = index_ + schedule_.ctas - stream.cut_tiles;
      index_ = index_ >= tiles && next < tiles + stream.tails * stream.cut_tiles ? next : -1;
    } else {
      const int next = index_ + schedule_.ctas;
      index_ = kPersistent && next < tiles + (kStreamK ? stream.tails * stream.cut_tiles : 0) ? next : -1;
    }
    if (is_valid()) locate();
  }

  // Under stream-K: whether the tile is cut, which of the cut tiles it is, and which part this is. Part 0 is the head.
  HUMMING_DEVICE bool is_cut() const { return kStreamK && index_ >= p_.stream_k.whole_tiles; }
  HUMMING_DEVICE int cut_tile() const { return index_ - p_.stream_k.whole_tiles - part() * p_.stream_k.cut_tiles; }
  HUMMING_DEVICE int part() const { return kStreamK ? part_ : 0; }

  // Which of the CTAs that share out the tile's K this is.
  HUMMING_DEVICE int split_index() const { return schedule_.splits > 1 ? blockIdx.y : part(); }

  HUMMING_DEVICE int first_k_block() const {
    if (part() > 0) return p_.stream_k.head_k_blocks + (part() - 1) * p_.stream_k.tail_k_blocks;
    return schedule_.splits > 1 ? blockIdx.y * schedule_.split_k_blocks : 0;
  }

  HUMMING_DEVICE int end_k_block() const {
    if (is_cut()) return p_.stream_k.head_k_blocks + part() * p_.stream_k.tail_k_blocks;
    return min(first_k_block() + schedule_.split_k_blocks, p_.weight.k_blocks);
  }

  HUMMING_DEVICE int expert() const { return 0; }
  HUMMING_DEVICE int first_row_block() const { return first_row_block_; }
  HUMMING_DEVICE int first_token() const { return first_token_; }
  HUMMING_DEVICE int tokens() const { return p_.tile.tokens; }
  HUMMING_DEVICE int scale_row(int token) const { return first_token_ + token; }
  HUMMING_DEVICE bool reads_weights_once() const { return schedule_.m_tiles == 1; }

  // Some outputs are computed twice, because the last M tile overlaps the one before it, and surplus CTAs repeat a
  // tile. Each output has exactly one owner. This tile owns so many of its tokens, from the first on.
  HUMMING_DEVICE int owned_tokens() const {
    const int to_last_tile = p_.x.m - tokens() - first_token_;
    return int(blockIdx.x) >= schedule_.ctas ? 0 : to_last_tile > 0 ? min(to_last_tile, tokens()) : tokens();
  }

  // Outputs that are computed twice have the same bits, unless stream-K cuts only one of their tiles.
  HUMMING_DEVICE int stored_tokens() const { return kStreamK ? owned_tokens() : tokens(); }

 private:
  // Tiles run down all the rows for one rasterization group after another, so that its activations stay in L2.
  HUMMING_DEVICE void locate() {
    if (kStreamK) part_ = is_cut() ? uint32_t(index_ - p_.stream_k.whole_tiles) / p_.stream_k.cut_tiles : 0;
    const uint32_t index = index_ - part() * p_.stream_k.cut_tiles;
    int n_tile = index, m_tile = 0;
    if (schedule_.m_tiles > 1) {
      const uint32_t group = schedule_.group_tiles.divide(index), within = index - group * schedule_.group_tiles.value;
      const int group_start = group * schedule_.raster_group;
      const bool is_last = group_start + schedule_.raster_group >= schedule_.m_tiles;
      const Divisor width = is_last ? schedule_.group_widths[1] : schedule_.group_widths[0];
      n_tile = width.divide(within);
      m_tile = group_start + within - n_tile * width.value;
    }
    if (p_.tile.multicast > 1) n_tile = n_tile * p_.tile.multicast + blockIdx.y;
    first_row_block_ = n_tile * p_.tile.row_blocks;
    first_token_ = min(m_tile * tokens(), p_.x.m - tokens());
    if (kPersistent && caller_ == Caller::kWarp) {
      first_row_block_ = ptx::uniform(first_row_block_);
      first_token_ = ptx::uniform(first_token_);
      if (kStreamK) part_ = ptx::uniform(part_);
    }
  }

  const GemmParams& p_;
  const ScheduleParams& schedule_;
  const Caller caller_;
  int index_, part_, first_row_block_, first_token_;
};

}  // namespace humming
