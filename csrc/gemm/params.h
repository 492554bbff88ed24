// The kernels' argument: a problem and its plan, with the host's arithmetic done.
//
// A block computes one tile at a time, in *teams*. A team multiplies 64 rows by all the tile's tokens. Teams side by
// side (row groups) share activations; teams one behind another (k groups) take the k steps in turn. A split cuts K
// further, among the blocks that share blockIdx.x.
#pragma once

#include "common/ring.h"
#include "quant/codec.h"

namespace humming {

struct GemmParams {
  const char* slots;
  const float* row_factors;
  const uint16_t* x;  // 16-byte aligned rows of x_columns, a multiple of 64
  const uint16_t* bias;
  uint16_t* y;
  float* partial_sums;  // [split][m][padded n] where a split goes through global memory, else null
  int64_t x_stride, y_stride;
  int m, n, x_columns;
  int row_blocks, k_steps;
  bool paired_stores;  // y can be written two values at a time

  int row_groups, k_groups;
  int row_groups_reciprocal;  // 256 / row_groups, rounded up
  int split, steps_per_split;
  int cluster_split;  // the split if a cluster adds it up, else 1
  int multicast;      // blocks of a cluster that share their activations
  int row_tiles, token_tiles, band;
  int workers;     // gridDim.x; each takes every so-manyth tile
  int box_tokens;  // lines that a stage of activations has for each 64 columns

  RingShape weight_ring, x_ring;
  int inbox_octets;  // per row tile; see epilogue.cuh

  CodecParams codec;
};

}  // namespace humming
