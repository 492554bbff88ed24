// The GEMV kernel runs experts by giving each route some CTAs of its own. That pays while few routes share an expert.
#pragma once

#include "gemm/sm75/gemv_int8.cuh"
#include "moe/routing.cuh"

namespace humming {

// Like OnlyToken. Each thread looks the route up for itself, since that takes less time than passing it on.
class RouteToken {
 public:
  using Params = ExpertParams;

  HUMMING_DEVICE explicit RouteToken(const ExpertParams& p) : p_(p) {
    const int index = p.schedule.group_tiles.divide(blockIdx.x);
    if (!p.routing.is_settled) ptx::pdl_wait();
    const TokenTile tile = find_tile(p.routing, index, 1);
    cta_ = blockIdx.x - index * p.schedule.n_tiles;
    expert_ = ptx::uniform(tile.expert);
    position_ = ptx::uniform(tile.first);
    route_ = ptx::uniform(route_at(p.routing, tile, 0));
  }

  HUMMING_DEVICE bool exists() const { return uint32_t(route_) < uint32_t(p_.routing.route_count); }
  HUMMING_DEVICE int cta() const { return cta_; }
  HUMMING_DEVICE int input_row() const { return p_.per_route ? route_ : source_row(p_, route_, position_); }

  // Without opaque(), the addresses that follow from these would hold registers all through the main loop.
  HUMMING_DEVICE int expert() const { return ptx::opaque(expert_); }
  HUMMING_DEVICE int output_row() const { return ptx::opaque(target_row(p_, route_, position_)); }
  HUMMING_DEVICE float2 weights() const {
    const float weight = p_.route_weights ? __ldcg(p_.route_weights + ptx::opaque(route_)) : 1;
    return {weight, p_.weight_on_input ? 1 : weight};
  }

 private:
  const ExpertParams& p_;
  int cta_, expert_, position_, route_;
};

}  // namespace humming
