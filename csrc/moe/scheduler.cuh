// Which tokens of which expert a CTA works on. Looking a tile up is a chain of dependent loads. So one warp does it,
// and describes the tile in shared memory for the others. In a persistent CTA that warp runs ahead through a pipeline.
#pragma once

#include "common/lanes.cuh"
#include "common/pipeline.cuh"
#include "gemm/loaders/activations.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/tile_config.h"
#include "moe/routing.cuh"

namespace humming {

struct TokenEntry {
  int route;  // the row of y, or -1
  float weight, scale;
  int source;  // the row of x that the route belongs to, or -1
};

// Iterates over a CTA's tiles, like DenseScheduler. Every output has one tile, which therefore owns it.
// With kTakesFp4, 16-bit activations may be widened 4-bit ones, which have token scales too.
template <int kBlockM, bool kPersistent, bool kTakesFp4 = false>
class GroupedScheduler {
 public:
  static constexpr bool kHasRoutes = true;

  // A whole warp calls this. `consumers` is the number of threads that iterate.
  static HUMMING_DEVICE void init_barriers(int consumers) { TilePipeline({kTileStages}).init_barriers(32, consumers); }

  // One warp of a persistent CTA runs this. A short tile takes no longer than a few loads, so the lanes look up 32
  // tiles at once, and routes are fetched a tile ahead. A description without tokens marks the end.
  static HUMMING_DEVICE void produce_tiles(const ExpertParams& p) {
    TilePipeline pipeline({kTileStages});
    if (!p.routing.is_settled) ptx::pdl_wait();
    for (int first = blockIdx.x;; first += 32 * p.schedule.ctas) {
      const Place places = look_up(p, first + ptx::lane_index() * p.schedule.ctas);
      Description next(p, places.of_lane(0));
#pragma unroll 1
      for (int lane = 0; lane < 32; ++lane) {
        const Description current = next;
        if (lane < 31) next = {p, places.of_lane(lane + 1)};
        pipeline.wait_until_empty();
        const bool is_last = current.place.tile.count < 0;
        if (current.write(p, stage_at(p, pipeline.stage())) == 0 && !is_last) continue;
        ptx::arrive(pipeline.full_barrier());
        if (is_last) return;
        pipeline.advance();
      }
    }
  }

  HUMMING_DEVICE explicit GroupedScheduler(const ExpertParams& p, Caller caller = Caller::kWarp)
      : p_(p), caller_(caller) {
    if constexpr (!kPersistent) {
      if (!p.routing.is_settled) ptx::pdl_wait();
      if (threadIdx.x < 32) Description(p, look_up(p, blockIdx.x)).write(p, stage_at(p, 0));
      __syncthreads();
    }
    read_header();
  }

  HUMMING_DEVICE bool is_valid() const { return tokens_ > 0; }

  HUMMING_DEVICE void advance() {
    ptx::arrive(pipeline_.empty_barrier());
    pipeline_.advance();
    read_header();
  }

  HUMMING_DEVICE int first_k_block() const { return 0; }
  HUMMING_DEVICE int end_k_block() const { return p_.weight.k_blocks; }

  HUMMING_DEVICE int expert() const { return expert_; }
  HUMMING_DEVICE int first_row_block() const { return first_row_block_; }
  HUMMING_DEVICE int tokens() const { return tokens_; }
  HUMMING_DEVICE bool reads_weights_once() const { return shared_word(stage_at(p_, pipeline_.stage()) + 12) % 2; }
  HUMMING_DEVICE int first_position() const { return shared_word(stage_at(p_, pipeline_.stage()) + 12) / 2; }
  HUMMING_DEVICE int scale_row(int token) const { return shared_word(entry_at(token) + offsetof(TokenEntry, source)); }
  HUMMING_DEVICE int input_row(int token) const {
    return shared_word(entry_at(token) + (p_.per_route ? 0 : offsetof(TokenEntry, source)));
  }

  // Fills in the entries' weights and scales with cp.async. They arrive with the next stage of activations.
  HUMMING_DEVICE void load_route_factors(ThreadGroup group, bool quantized) const {
    const bool scaled = (quantized || (kTakesFp4 && p_.x.format.is_fp4())) && !p_.x.groups;
#pragma unroll 1
    for (int token = group.thread; token < tokens_ && (scaled || p_.route_weights); token += group.threads) {
      const uint32_t entry = entry_at(token);
      const int route = shared_word(entry);
      if (route < 0) continue;
      if (p_.route_weights) ptx::cp_async_4(entry + offsetof(TokenEntry, weight), p_.route_weights + route);
      if (!scaled) continue;
      ptx::cp_async_4(entry + offsetof(TokenEntry, scale),
                      p_.x.scales.data + scale_row(token) * p_.x.scales.row_stride);
    }
  }

  // Returns a token's entry without its source.
  template <bool kQuantized>
  HUMMING_DEVICE TokenEntry entry(int token) const {
    constexpr bool kScaled = kQuantized || kTakesFp4;
    uint32_t words[4];
    ptx::load_shared<kScaled ? 4 : 2>(words, entry_at(token));
    return {int(words[0]), __uint_as_float(words[1]), kScaled ? __uint_as_float(words[2]) : 1};
  }

 private:
  using TilePipeline = Pipeline<kTileBarriersAt, PipelineLayout>;

  static HUMMING_DEVICE uint32_t stage_at(const ExpertParams& p, int stage) {
    return ptx::shared_base() + p.shared.tiles_at + stage * tile_stage_bytes(kBlockM);
  }

  HUMMING_DEVICE uint32_t entry_at(int token) const { return stage_at(p_, pipeline_.stage()) + 16 * (1 + token); }

  struct Place {
    TokenTile tile;
    int first_row_block;

    HUMMING_DEVICE Place of_lane(int lane) const {
      const auto take = [lane](int value) { return __shfl_sync(~0u, value, lane); };
      return {{take(tile.expert), take(tile.first), take(tile.count), take(tile.alone)}, take(first_row_block)};
    }
  };

  // Consecutive CTAs share their tokens, and an expert's next tokens come while its weights are still in L2.
  static HUMMING_DEVICE Place look_up(const ExpertParams& p, uint32_t index) {
    const int m_tile = index / p.schedule.n_tiles, n_tile = index - m_tile * p.schedule.n_tiles;
    const bool exists = m_tile < p.routing.most_tiles;
    return {exists ? find_tile(p.routing, m_tile, p.tile.stage_tokens) : TokenTile{.count = -1},
            n_tile * p.tile.row_blocks};
  }

  // A warp holds one description, with a few routes in each lane.
  struct Description {
    static constexpr int kRounds = ceil_div(kBlockM, 32);
    Place place;
    int routes[kRounds];

    HUMMING_DEVICE Description(const ExpertParams& p, const Place& place) : place(place) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) routes[i] = route_at(p.routing, place.tile, 32 * i + ptx::lane_index());
    }

    // Returns the number of tokens up to the last one that has a route.
    HUMMING_DEVICE int write(const ExpertParams& p, uint32_t to) const {
      uint32_t tokens = 0;
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int token = 32 * i + ptx::lane_index();
        const uint32_t route = routes[i], one = __float_as_uint(1);
        const bool valid = route < uint32_t(p.routing.route_count);
        const int position = place.tile.first + token;
        const uint4 entry{valid ? target_row(p, route, position) : ~0u, one, one,
                          valid ? source_row(p, route, position) : ~0u};
        if (token < kBlockM) ptx::store_shared(to + 16 * (1 + token), entry);
        if (valid) tokens = token + 1;
      }
      tokens = largest_among(tokens, 32);
      const uint4 header{tokens, uint32_t(place.tile.expert), uint32_t(place.first_row_block),
                         2u * place.tile.first + place.tile.alone};
      if (ptx::lane_index() == 0) ptx::store_shared(to, header);
      return tokens;
    }
  };

  HUMMING_DEVICE void read_header() {
    if constexpr (kPersistent) pipeline_.wait_until_full();
    uint32_t words[4];
    ptx::load_shared<4>(words, stage_at(p_, pipeline_.stage()));
    tokens_ = caller_ == Caller::kWarp ? ptx::uniform(words[0]) : words[0];
    expert_ = words[1];
    first_row_block_ = words[2];
  }

  const ExpertParams& p_;
  const Caller caller_;
  TilePipeline pipeline_{{kTileStages}};
  int tokens_, expert_, first_row_block_;
};

}  // namespace humming
