// Which tokens of which expert a block works on. One warp looks a tile up and describes it in shared memory, so that
// the chain of loads behind that runs ahead of the tile in a persistent block.
#pragma once

#include "common/lanes.cuh"
#include "common/ring.cuh"
#include "gemm/copies.cuh"
#include "moe/params.h"

namespace humming {

// Routing data may be read before the wait for the previous kernel, and so is never taken from L1.
HUMMING_DEVICE int64_t load_integer(Integers from, int64_t index) {
  return from.wide ? __ldcg(static_cast<const int64_t*>(from.data) + index)
                   : __ldcg(static_cast<const int32_t*>(from.data) + index);
}

// -1 if the route has no expert here.
HUMMING_DEVICE int expert_of(const RouterIds& router, int64_t route) {
  int64_t id = load_integer(router.ids, route);
  if (router.expert_map) id = id >= 0 && id < router.global_experts ? __ldcg(router.expert_map + id) : -1;
  return id >= 0 && id < router.experts ? id : -1;
}

// Its count is 0 for a tile to skip, and negative after the last.
HUMMING_DEVICE TokenTile find_tile(const Routing& routing, int index, int most_tokens) {
  if (routing.kind == Routing::kDirect) {
    const int expert = expert_of(routing.router, index);
    return {expert, index, expert >= 0, true};
  }
  if (routing.kind == Routing::kListed) {
    const uint4 tile = __ldcg(reinterpret_cast<const uint4*>(routing.tiles + index));
    return {int(tile.x), int(tile.y), index < __ldcg(routing.tile_count) ? int(tile.z) : -1, int(tile.w)};
  }
  const int block = index / routing.tiles_per_block, offset = index % routing.tiles_per_block * most_tokens;
  const int expert = routing.block_experts[block], first = block * routing.block_size + offset;
  const int used = min(*routing.used_length, routing.sorted_length), left = first < used ? used - first : -1;
  const bool is_local = expert >= 0 && expert < routing.router.experts;
  return {expert, first, min(left, is_local ? min(most_tokens, routing.block_size - offset) : 0), false};
}

// -1 if the tile has none there.
HUMMING_DEVICE int route_at(const Routing& routing, const TokenTile& tile, int token) {
  if (token >= tile.count) return -1;
  const int route = routing.routes ? __ldcg(routing.routes + tile.first + token) : tile.first + token;
  return route >= 0 && route < routing.route_count ? route : -1;
}

struct TokenEntry {
  int route;  // the row of y, or -1
  float weight, scale;
  int source;  // the row of x that the route belongs to
};

// A warp's walk over its block's tiles, like DenseScheduler's.
template <int kTokens, bool kPersistent>
class ExpertScheduler {
 public:
  using Params = ExpertParams;

  // Called by a whole warp. `readers` are the warps that walk.
  static HUMMING_DEVICE void init_barriers(int readers) { Ring({kTileStages}).init_barriers(1, readers); }

  // The work of one warp in a persistent block. A description without tokens ends the walk.
  static HUMMING_DEVICE void describe_tiles(const ExpertParams& p) {
    Ring ring({kTileStages});
    if (!p.routing.is_settled) ptx::wait_for_previous_kernel();
    for (int index = blockIdx.x, tokens = 0; tokens >= 0; index += p.workers) {
      ring.wait_until_empty();
      tokens = describe(p, index, stage_at(p, ring.stage()));
      __syncwarp();
      if (tokens == 0) continue;
      if (ptx::lane_index() == 0) ptx::arrive(ring.full_barrier());
      ring.advance();
    }
  }

  HUMMING_DEVICE explicit ExpertScheduler(const ExpertParams& p) : p_(p) {
    if constexpr (!kPersistent) {
      if (!p.routing.is_settled) ptx::wait_for_previous_kernel();
      if (threadIdx.x < 32) describe(p, blockIdx.x, stage_at(p, 0));
      __syncthreads();
    }
    read_header();
  }

  HUMMING_DEVICE bool has_tile() const { return tokens_ > 0; }

  HUMMING_DEVICE void advance() {
    __syncwarp();
    if (ptx::lane_index() == 0) ptx::arrive(ring_.empty_barrier());
    ring_.advance();
    read_header();
  }

  HUMMING_DEVICE int first_step() const { return 0; }
  HUMMING_DEVICE int end_step() const { return p_.k_steps; }

  HUMMING_DEVICE int expert() const { return expert_; }
  HUMMING_DEVICE int first_block() const { return first_block_; }
  HUMMING_DEVICE int tokens() const { return tokens_; }
  HUMMING_DEVICE bool reads_weights_once() const { return shared_word(stage_at(p_, ring_.stage()) + 12); }
  HUMMING_DEVICE int scale_row(int token) const { return shared_word(entry_at(token) + offsetof(TokenEntry, source)); }
  HUMMING_DEVICE int input_row(int token) const {
    return max(int(shared_word(entry_at(token) + (p_.per_route ? 0 : offsetof(TokenEntry, source)))), 0);
  }

  HUMMING_DEVICE const float* tables() const { return p_.tables + expert_ * p_.table_words; }
  HUMMING_DEVICE const uint16_t* bias() const { return p_.bias + int64_t{expert_} * p_.n; }

  // The scales arrive with the next stage of activations.
  HUMMING_DEVICE void copy_token_scales(Share share) const {
    for (int token = share.thread; token < tokens_; token += share.threads) {
      const float* from = p_.x_scales.data + scale_row(token) * p_.x_scales.row_stride;
      ptx::copy_4_bytes(entry_at(token) + offsetof(TokenEntry, scale), from);
    }
  }

  HUMMING_DEVICE TokenEntry entry(int token) const {
    uint32_t words[4];
    ptx::load_shared<4>(words, entry_at(token));
    return {int(words[0]), __uint_as_float(words[1]), __uint_as_float(words[2]), int(words[3])};
  }

 private:
  using Ring = BulkRing<kTileBarriersAt, RingShape>;

  static HUMMING_DEVICE uint32_t stage_at(const ExpertParams& p, int stage) {
    return ptx::shared_base() + p.tile_ring_at + stage * tile_stage_bytes(kTokens);
  }

  HUMMING_DEVICE uint32_t entry_at(int token) const { return stage_at(p_, ring_.stage()) + 16 * (1 + token); }

  // Blocks that follow each other share their tokens, and an expert's next tokens come while its weights are in L2.
  // Returns the tokens up to the last that has a route, or -1 after the last tile.
  static HUMMING_DEVICE int describe(const ExpertParams& p, uint32_t index, uint32_t to) {
    constexpr int kRounds = ceil_div(kTokens, 32);
    const int token_tile = index / p.row_tiles, first_block = (index - token_tile * p.row_tiles) * p.row_groups;
    const TokenTile tile =
        token_tile < p.token_tiles ? find_tile(p.routing, token_tile, p.box_tokens) : TokenTile{.count = -1};
    const int lane = ptx::lane_index();
    int routes[kRounds];
    float weights[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) routes[i] = route_at(p.routing, tile, 32 * i + lane);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) weights[i] = p.weights && routes[i] >= 0 ? __ldcg(p.weights + routes[i]) : 1;
    uint32_t tokens = 0;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int token = 32 * i + lane;
      const uint32_t source = uint32_t(max(routes[i], 0)) / p.top_k;
      const uint4 entry{uint32_t(routes[i]), __float_as_uint(weights[i]), __float_as_uint(1), source};
      if (token < kTokens) ptx::store_shared(to + 16 * (1 + token), entry);
      if (routes[i] >= 0) tokens = token + 1;
    }
    tokens = largest_among(tokens, 32);
    if (lane == 0)
      ptx::store_shared(to, uint4{tokens, uint32_t(tile.expert), uint32_t(first_block), uint32_t(tile.alone)});
    return tile.count < 0 ? -1 : int(tokens);
  }

  HUMMING_DEVICE void read_header() {
    if constexpr (kPersistent) ring_.wait_until_full();
    uint32_t words[4];
    ptx::load_shared<4>(words, stage_at(p_, ring_.stage()));
    tokens_ = ptx::uniform(words[0]), expert_ = ptx::uniform(words[1]), first_block_ = ptx::uniform(words[2]);
  }

  const ExpertParams& p_;
  Ring ring_{{kTileStages}};
  int tokens_, expert_, first_block_;
};

}  // namespace humming
