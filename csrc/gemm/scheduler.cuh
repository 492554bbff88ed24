// Which part of the product a block, and a team in it, works on.
#pragma once

#include "common/ptx.cuh"
#include "gemm/params.h"

namespace humming {

struct Tile {
  int first_block;  // of 64 rows. The last tile may reach past the weight.
  int first_token;
};

struct Team {
  int row_group, k_group;

  HUMMING_DEVICE Team(const GemmParams& p, int index) {
    k_group = index * p.row_groups_reciprocal >> 8;
    row_group = index - k_group * p.row_groups;
  }

  // A stage of weights is [row group][k group] slots.
  HUMMING_DEVICE int slot_at(const GemmParams& p) const {
    return (row_group * p.k_groups + k_group) * p.codec.slot_bytes;
  }
};

class DenseScheduler {
 public:
  HUMMING_DEVICE explicit DenseScheduler(const GemmParams& p) : p_(p) {}

  HUMMING_DEVICE int tiles() const { return p_.row_tiles * p_.token_tiles; }
  HUMMING_DEVICE int first_step() const { return p_.split > 1 ? blockIdx.y * p_.steps_per_split : 0; }
  HUMMING_DEVICE int end_step() const { return min(first_step() + p_.steps_per_split, p_.k_steps); }

  // Tiles run down all the rows for one band of tokens after another, so that the band's activations stay in L2.
  HUMMING_DEVICE Tile tile(uint32_t index, int tile_tokens) const {
    int row_tile = index, token_tile = 0;
    if (p_.token_tiles > 1) {
      const uint32_t band_start = index / (p_.band * p_.row_tiles) * p_.band;
      const uint32_t within = index - band_start * p_.row_tiles, width = min(p_.band, p_.token_tiles - band_start);
      row_tile = within / width;
      token_tile = band_start + within % width;
    }
    if (p_.multicast > 1) row_tile = row_tile * p_.multicast + blockIdx.y;
    return {row_tile * p_.row_groups, token_tile * tile_tokens};
  }

  // Past the weight's end, the last block is read again and nothing is stored.
  HUMMING_DEVICE const char* slot(int block, int step) const {
    return p_.slots + (int64_t{min(block, p_.row_blocks - 1)} * p_.k_steps + step) * p_.codec.slot_bytes;
  }

 private:
  const GemmParams& p_;
};

}  // namespace humming
