// The kernels' argument: a problem and its plan, with the host's arithmetic done.
//
// A block computes one tile at a time, in *teams*. A team multiplies 64 rows by all the tile's tokens. Teams side by
// side (row groups) share activations; teams one behind another (k groups) take the k steps in turn. A split cuts K
// further, among the blocks that share blockIdx.x.
#pragma once

#include "common/ring.h"
#include "quant/codec.h"
#include "quant/input.h"

namespace humming {

// One plane of Marlin's layout (quant/marlin.h), and its box in a stage. It is all zeros if it is not loaded.
struct MarlinPlane {
  const char* data;
  int block_bytes;            // of 64 rows in a line
  int lines;                  // of one weight
  int step_lines, box_lines;  // of a k step, or 0 if one line serves all; and of a row group in a stage
  int stage_at;
};

constexpr int kMarlinPlanes = 3;

struct MarlinParams {
  MarlinPlane planes[kMarlinPlanes];  // codes, group scales, zero points
  int box_bytes;                      // of them all
  const uint16_t* row_scales;         // or null
  MarlinTensors tensors;
};

// Where the teams of a split meet; see exchange.cuh.
constexpr int kParcelBytes = 32 * 4 * sizeof(float);

struct InboxShape {
  int parcels, owned, share;  // of a warp's sums: all, a block's, and a k group's
  int owned_reciprocal;       // 2^16 / owned, rounded up
};

struct GemmParams {
  const char* slots;
  const float* tables;
  const uint16_t* bias;
  const char* x;  // 16-byte aligned rows of x_bytes. What follows counts as zeros.
  uint16_t* y;
  float* partial_sums;  // [split][m][padded n] where a split goes through global memory, else null
  int64_t y_stride;
  uint32_t x_stride, x_scale_stride;  // between rows, in bytes
  int m, n, x_bytes;
  int row_blocks, k_steps;
  bool paired_stores;  // y can be written two values at a time
  bool boxed_stores;   // and through a tensor map

  int row_groups, k_groups;
  int teams_abreast;          // the row groups, but in an upright block
  int row_groups_reciprocal;  // 256 / row_groups, rounded up
  int split, steps_per_split;
  int cluster_split;  // the split if a cluster adds it up, else 1
  int multicast;      // blocks of a cluster that share their activations
  int row_tiles, token_tiles, band;
  int workers;      // along x; each takes every so-manyth tile. Any further blocks do as the last one does.
  int tile_tokens;  // of every dense tile. The last one overlaps the one before, and stores the same bits there.
  int box_tokens;   // that a stage of activations has room for

  RingShape weight_ring, x_ring;
  InboxShape inbox;
  int stage_cycles;    // between the first stages of weights
  int handover_bytes;  // of a row group's weights that are still to load when the next kernel may move in
  int staging_at;      // of an upright block's results

  CodecParams codec;

  // Under 8-bit activations.
  InputFormat input;
  InputScales x_scales;
  const int32_t* x_zero_point;
  int x_groups, x_last_group;  // in a k step, or 0 if a scale holds for all of K; and the last that has a scale
  RingShape scale_ring;        // moves with x_ring. A stage is [k group][group][tile's tokens] floats.
  bool quantizes;              // x has 16 bits, and the two rings hold the block's whole share of K

  int tile_ring_at;  // of the expert scheduler

  MarlinParams marlin;
};

// The wgmma kernel's other argument: that of the activations, then those of Marlin's planes or of an upright output.
template <class Map, int kPlanes>
struct TensorMaps {
  Map maps[1 + kPlanes];
};

// That scheduler describes a tile by a header and an entry for each token, of 16 bytes each.
constexpr int kTileStages = 3;
HUMMING_HOST_DEVICE constexpr int tile_stage_bytes(int tokens) { return 16 * (1 + tokens); }

}  // namespace humming
