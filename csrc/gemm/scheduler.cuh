// Which part of a dense product a block, and a team in it, works on. moe/scheduler.cuh has the other scheduler.
#pragma once

#include "common/ptx.cuh"
#include "gemm/params.h"

namespace humming {

struct Team {
  int row_group, k_group;

  HUMMING_DEVICE Team(const GemmParams& p, int index, bool has_k_groups) {
    k_group = !has_k_groups ? 0 : index * p.row_groups_reciprocal >> 8;
    row_group = index - k_group * p.row_groups;
  }

  // A stage of weights is [row group][k group] slots.
  HUMMING_DEVICE int slot_at(const GemmParams& p) const {
    return (row_group * p.k_groups + k_group) * p.codec.slot_bytes;
  }
};

enum class Walker { kWarp, kLane };

// A walk over a block's tiles.
template <bool kPersistent>
class DenseScheduler {
 public:
  using Params = GemmParams;

  HUMMING_DEVICE explicit DenseScheduler(const GemmParams& p, Walker walker = Walker::kWarp)
      : p_(p), walker_(walker), index_(min(int(blockIdx.x), p.workers - 1)) {
    locate();
  }

  HUMMING_DEVICE bool has_tile() const { return index_ >= 0; }

  HUMMING_DEVICE void advance() {
    index_ = kPersistent && index_ + p_.workers < p_.row_tiles * p_.token_tiles ? index_ + p_.workers : -1;
    if (has_tile()) locate();
  }

  HUMMING_DEVICE int first_step() const { return p_.split > 1 ? blockIdx.y * p_.steps_per_split : 0; }
  HUMMING_DEVICE int end_step() const { return min(first_step() + p_.steps_per_split, p_.k_steps); }

  HUMMING_DEVICE int expert() const { return 0; }
  HUMMING_DEVICE int first_block() const { return first_block_; }  // of 64 rows
  HUMMING_DEVICE int first_token() const { return first_token_; }
  HUMMING_DEVICE int tokens() const { return p_.tile_tokens; }
  HUMMING_DEVICE int scale_row(int token) const { return first_token_ + token; }
  HUMMING_DEVICE bool reads_weights_once() const { return p_.token_tiles == 1; }

  HUMMING_DEVICE const float* tables() const { return p_.tables; }
  HUMMING_DEVICE const uint16_t* bias() const { return p_.bias; }

 private:
  // Tiles run down all the rows for one band of tokens after another, so that the band's activations stay in L2.
  HUMMING_DEVICE void locate() {
    const uint32_t index = index_;
    int row_tile = index, token_tile = 0;
    if (p_.token_tiles > 1) {
      const uint32_t band_start = index / (p_.band * p_.row_tiles) * p_.band;
      const uint32_t within = index - band_start * p_.row_tiles, width = min(p_.band, p_.token_tiles - band_start);
      row_tile = within / width;
      token_tile = band_start + within % width;
    }
    if (p_.multicast > 1) row_tile = row_tile * p_.multicast + blockIdx.y;
    first_block_ = row_tile * p_.row_groups, first_token_ = min(token_tile * p_.tile_tokens, p_.m - p_.tile_tokens);
    if (kPersistent && walker_ == Walker::kWarp)
      first_block_ = ptx::uniform(first_block_), first_token_ = ptx::uniform(first_token_);
  }

  const GemmParams& p_;
  const Walker walker_;
  int index_, first_block_, first_token_;
};

}  // namespace humming
