// Which tokens of which expert a block works on. One warp looks a tile up and describes it in shared memory, so that
// the chain of loads behind that runs ahead of the tile in a persistent block.
#pragma once

#include "common/lanes.cuh"
#include "common/ring.cuh"
#include "gemm/copies.cuh"
#include "gemm/scheduler.cuh"
#include "moe/routing.cuh"

namespace humming {

struct TokenEntry {
  int route;  // the row of y, or -1
  float weight, scale;
  int source;  // the row of x that the route belongs to, or -1
};

// A walk over a block's tiles, like DenseScheduler's.
template <int kTokens, bool kPersistent>
class ExpertScheduler {
 public:
  using Params = ExpertParams;

  // Called by a whole warp. `readers` are the threads that walk.
  static HUMMING_DEVICE void init_barriers(int readers) { Ring({kTileStages}).init_barriers(32, readers); }

  // The work of one warp in a persistent block. A short tile takes no longer than a few loads, so its lanes look up 32
  // tiles at once, and it fetches routes a tile ahead. A description without tokens ends the walk.
  static HUMMING_DEVICE void describe_tiles(const ExpertParams& p) {
    Ring ring({kTileStages});
    if (!p.routing.is_settled) ptx::wait_for_previous_kernel();
    for (int first = blockIdx.x;; first += 32 * p.workers) {
      const Place places = look_up(p, first + ptx::lane_index() * p.workers);
      Description next(p, places.of_lane(0));
#pragma unroll 1
      for (int lane = 0; lane < 32; ++lane) {
        const Description current = next;
        if (lane < 31) next = {p, places.of_lane(lane + 1)};
        ring.wait_until_empty();
        const bool is_last = current.place.tile.count < 0;
        if (current.write(p, stage_at(p, ring.stage())) == 0 && !is_last) continue;
        ptx::arrive(ring.full_barrier());
        if (is_last) return;
        ring.advance();
      }
    }
  }

  HUMMING_DEVICE explicit ExpertScheduler(const ExpertParams& p, Walker walker = Walker::kWarp)
      : p_(p), walker_(walker) {
    if constexpr (!kPersistent) {
      if (!p.routing.is_settled) ptx::wait_for_previous_kernel();
      if (threadIdx.x < 32) Description(p, look_up(p, blockIdx.x)).write(p, stage_at(p, 0));
      __syncthreads();
    }
    read_header();
  }

  HUMMING_DEVICE bool has_tile() const { return tokens_ > 0; }

  HUMMING_DEVICE void advance() {
    ptx::arrive(ring_.empty_barrier());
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
    return shared_word(entry_at(token) + (p_.per_route ? 0 : offsetof(TokenEntry, source)));
  }

  HUMMING_DEVICE const float* tables() const { return p_.tables + uint64_t(uint32_t(expert_)) * p_.table_words; }
  HUMMING_DEVICE const uint16_t* bias() const { return p_.bias + int64_t{expert_} * p_.n; }

  // Fills in the entries' weights and scales. They arrive with the next stage of activations.
  HUMMING_DEVICE void copy_factors(Share share, bool quantized) const {
    const bool scaled = quantized && !p_.x_groups;
#pragma unroll 1
    for (int token = share.thread; token < tokens_ && (scaled || p_.weights); token += share.threads) {
      const int route = shared_word(entry_at(token));
      if (route < 0) continue;
      if (p_.weights) ptx::copy_4_bytes(entry_at(token) + offsetof(TokenEntry, weight), p_.weights + route);
      if (scaled)
        ptx::copy_4_bytes(entry_at(token) + offsetof(TokenEntry, scale),
                          p_.x_scales.data + scale_row(token) * p_.x_scales.row_stride);
    }
  }

  // Without its source.
  template <bool kScaled>
  HUMMING_DEVICE TokenEntry entry(int token) const {
    uint32_t words[4];
    ptx::load_shared<kScaled ? 4 : 2>(words, entry_at(token));
    return {int(words[0]), __uint_as_float(words[1]), kScaled ? __uint_as_float(words[2]) : 1};
  }

 private:
  using Ring = BulkRing<kTileBarriersAt, RingShape>;

  static HUMMING_DEVICE uint32_t stage_at(const ExpertParams& p, int stage) {
    return ptx::shared_base() + p.tile_ring_at + stage * tile_stage_bytes(kTokens);
  }

  HUMMING_DEVICE uint32_t entry_at(int token) const { return stage_at(p_, ring_.stage()) + 16 * (1 + token); }

  struct Place {
    TokenTile tile;
    int first_block;

    HUMMING_DEVICE Place of_lane(int lane) const {
      const auto take = [lane](int value) { return __shfl_sync(~0u, value, lane); };
      return {{take(tile.expert), take(tile.first), take(tile.count), take(tile.alone)}, take(first_block)};
    }
  };

  // Blocks that follow each other share their tokens, and an expert's next tokens come while its weights are in L2.
  static HUMMING_DEVICE Place look_up(const ExpertParams& p, uint32_t index) {
    const int token_tile = index / p.row_tiles, first_block = (index - token_tile * p.row_tiles) * p.row_groups;
    return {token_tile < p.routing.most_tiles ? find_tile(p.routing, token_tile, p.box_tokens) : TokenTile{.count = -1},
            first_block};
  }

  // A warp's, with a few routes in each lane.
  struct Description {
    static constexpr int kRounds = ceil_div(kTokens, 32);
    Place place;
    int routes[kRounds];

    HUMMING_DEVICE Description(const ExpertParams& p, const Place& place) : place(place) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) routes[i] = route_at(p.routing, place.tile, 32 * i + ptx::lane_index());
    }

    // Returns the tokens up to the last that has a route.
    HUMMING_DEVICE int write(const ExpertParams& p, uint32_t to) const {
      uint32_t tokens = 0;
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int token = 32 * i + ptx::lane_index();
        const uint32_t route = routes[i], one = __float_as_uint(1);
        const bool valid = route < uint32_t(p.routing.route_count);
        if (token < kTokens)
          ptx::store_shared(to + 16 * (1 + token),
                            uint4{valid ? route : ~0u, one, one, valid ? p.top_k.divide(route) : ~0u});
        if (valid) tokens = token + 1;
      }
      tokens = largest_among(tokens, 32);
      if (ptx::lane_index() == 0)
        ptx::store_shared(
            to, uint4{tokens, uint32_t(place.tile.expert), uint32_t(place.first_block), uint32_t(place.tile.alone)});
      return tokens;
    }
  };

  HUMMING_DEVICE void read_header() {
    if constexpr (kPersistent) ring_.wait_until_full();
    uint32_t words[4];
    ptx::load_shared<4>(words, stage_at(p_, ring_.stage()));
    tokens_ = walker_ == Walker::kWarp ? ptx::uniform(words[0]) : words[0], expert_ = words[1], first_block_ = words[2];
  }

  const ExpertParams& p_;
  const Walker walker_;
  Ring ring_{{kTileStages}};
  int tokens_, expert_, first_block_;
};

}  // namespace humming
