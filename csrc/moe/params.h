// The expert kernels' argument. Their tiles are found on the device, so that no call waits for it.
#pragma once

#include "gemm/tma_maps.h"
#include "moe/problem.h"

namespace humming {

// The expert of each route, as the router gives it.
struct RouterIds {
  Integers ids;
  const int32_t* expert_map;  // or null
  int global_experts, experts;
};

// Some tokens of one expert: `count` positions from `first` on, in a list of routes.
struct alignas(16) TokenTile {
  int expert, first, count;
  int alone;  // the expert has no other tile
};

struct Routing {
  enum Kind : uint8_t {
    kDirect,  // each route is a tile, which needs no sorting
    kListed,  // an earlier kernel has listed the tiles
    kBlocks,  // the caller's blocks of sorted routes, each cut into tiles_per_block
  } kind;
  bool is_settled;  // all of it was written before the previous kernel began, and so can be read without waiting
  int route_count;
  int most_tiles;         // that there can be along the tokens
  const int32_t* routes;  // at each position. If null, a position is its own route.

  RouterIds router;

  const TokenTile* tiles;
  const int32_t* tile_count;

  const int32_t *block_experts, *used_length;
  int sorted_length, block_size, tiles_per_block;
};

enum class ExpertEpilogue : uint8_t {
  kPairs,      // no activation function, paired stores, and no weights on the input
  kGatedSilu,  // and no weights at all
  kAny,
};

struct ExpertParams : GemmParams {
  Routing routing;
  Divisor top_k;   // Route i has the scales of row i / top_k.
  bool per_route;  // Route i reads row i of x, and not row i / top_k.
  // A route's row of y, or of x, is its position in the list of routes. An expert's rows then lie together.
  bool writes_positions, reads_positions;
  const float* route_weights;  // or null
  bool weight_on_input;        // The route weights multiply the product, but not the bias.
  Activation activation;       // A gated one makes one output of each pair of rows.
  ExpertEpilogue epilogue;
  CUtensorMap y_map;  // With y.tma_stores. The rows of y are then positions, whatever writes_positions says.
};

}  // namespace humming
