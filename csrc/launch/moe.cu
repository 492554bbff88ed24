// Launches the kernels of an expert product, and of a whole layer.
#include "launch/dispatch.h"
#include "launch/launch.h"
#include "moe/passes.cuh"

namespace humming {
namespace {

ExpertEpilogue choose_epilogue(const ExpertParams& p) {
  const auto is = [&](ActivationKind kind, Gating gating) {
    return p.activation.kind == kind && p.activation.gating == gating;
  };
  if (is(ActivationKind::kSilu, Gating::kInterleaved) && !p.route_weights) return ExpertEpilogue::kGatedSilu;
  const bool plain =
      is(ActivationKind::kIdentity, Gating::kNone) && p.y.alignment >= 2 && !(p.route_weights && p.weight_on_input);
  return plain ? ExpertEpilogue::kPairs : ExpertEpilogue::kAny;
}

// One call's launches.
class ExpertCall {
 public:
  ExpertCall(int64_t plan, int device, void* stream, const AllocateScratch& allocate)
      : launcher{static_cast<cudaStream_t>(stream), profile_of(device).has_clusters()},
        plan_(plan),
        device_(device),
        allocate_(allocate) {}

  PreparedLaunch plan(const ExpertWeights& weights, const Inputs& x, int routes, int block_size = 0) const {
    const PackedShape& shape = weights.first.shape;
    GemmShape product{weights.first.format, std::max(routes, 1), shape.row_blocks(), shape.k_blocks, false,
                      weights.count,        block_size};
    product.has_byte_scales = scales_fit_bytes(product.format.input, x.quantized);
    return cached_launch(product, plan_, device_);
  }

  template <class Element>
  Element* allocate(size_t count) const {
    return static_cast<Element*>(allocate_(count * sizeof(Element)));
  }

  // Room for the tiles of `routes` in any order, followed by `more_words`.
  TileList allocate_list(int routes, int experts, int most_tokens, size_t more_words = 0) const {
    const int room = std::min(routes, routes / most_tokens + experts);
    const auto tiles = allocate<TokenTile>(room + ceil_div(1 + more_words, 4));
    return {tiles, reinterpret_cast<int32_t*>(tiles + room), most_tokens, room};
  }

  // `p` has the fields that ExpertParams adds.
  void multiply(const PreparedLaunch& launch, ExpertParams p, const ExpertWeights& weights, const Inputs& x,
                const int32_t* route_experts, void* y, int64_t y_stride) const {
    const Preparation preparation{
        weights.first,       p.routing.route_count / p.top_k.value, x, kVectorBytes, {route_experts, p.top_k.value},
        weights.table_words, launch.config.codec.takes_codes()};
    const PreparedInputs inputs = prepare_inputs(preparation, launcher, allocate_);
    static_cast<GemmParams&>(p) = launch.params;
    set_operands(p, weights.first, inputs, weights.bias, y, y_stride);
    p.weight.expert_table_words = weights.table_words;
    p.per_route = inputs.per_route;
    p.epilogue = choose_epilogue(p);

    HUMMING_REQUIRE(y_stride <= kMaxRowBytes / 2, "the rows of out must be at most ", kMaxRowBytes / 2,
                    " elements apart, got ", y_stride);
    const int64_t tiles = int64_t{p.schedule.n_tiles} * p.routing.most_tiles;
    HUMMING_REQUIRE(tiles <= INT32_MAX / 2, "too many routes for a weight of ", p.weight.n,
                    " rows: ", p.routing.route_count);
    p.schedule.ctas = launch.config.persistent ? std::min<int64_t>(tiles, p.schedule.ctas) : tiles;
    launch.run(launcher, p.schedule.ctas, p, weights.first, weights.count, device_);
  }

  const Launcher launcher;

 private:
  const int64_t plan_;
  const int device_;
  const AllocateScratch& allocate_;
};

void use_list(ExpertParams& p, const TileList& list) {
  p.routing.kind = Routing::kListed;
  p.routing.tiles = list.tiles;
  p.routing.tile_count = list.count;
  p.routing.most_tiles = list.room;
}

Grid routing_grid(int ctas, int items, int experts) {
  return {dim3(ctas), std::clamp(round_up(items, 32), 64, kRoutingThreads), kRoutingTables * experts * 4};
}

// Without sorting, an expert that two tokens choose is multiplied twice. That is the cheaper way while it is rare.
bool is_sorting_worthwhile(const FusedMoeProblem& problem) {
  const int experts = problem.expert_map ? problem.global_experts : problem.w13.count;
  return int64_t{problem.tokens - 1} * problem.top_k * 6 > experts;
}

}  // namespace

void expert_gemm_cuda(const ExpertGemmProblem& problem, int64_t plan, int device, void* stream,
                      const AllocateScratch& allocate) {
  const ExpertCall call(plan, device, stream, allocate);
  const int routes = problem.rows * problem.top_k, experts = problem.weights.count;
  const PreparedLaunch launch = call.plan(problem.weights, problem.x, problem.expected_routes,
                                          problem.form == ExpertForm::kIndexed ? problem.block_size : 0);
  const int most_tokens = launch.params.tile.stage_tokens;

  ExpertParams p{};
  p.top_k = problem.top_k;
  p.route_weights = problem.route_weights;
  p.routing.route_count = routes;
  p.routing.router.experts = experts;
  if (problem.form == ExpertForm::kIndexed) {
    const int tiles_per_block = ceil_div(std::min(problem.block_size, problem.sorted_length), most_tokens);
    const int blocks = std::min<int64_t>(problem.blocks, ceil_div(int64_t{problem.sorted_length}, problem.block_size));
    p.routing = {.kind = Routing::kBlocks,
                 .route_count = routes,
                 .most_tiles = blocks * tiles_per_block,
                 .routes = problem.sorted_routes,
                 .router = {.experts = experts},
                 .block_experts = problem.block_experts,
                 .used_length = problem.used_length,
                 .sorted_length = problem.sorted_length,
                 .block_size = problem.block_size,
                 .tiles_per_block = tiles_per_block};
    if (p.routing.most_tiles == 0) return;
  } else {
    const TileList list = call.allocate_list(routes, experts, most_tokens);
    const GroupParams groups{problem.layout, problem.form == ExpertForm::kMasked, experts, problem.rows, list};
    call.launcher.run(list_groups, routing_grid(1, experts, experts), groups);
    use_list(p, list);
  }

  int32_t* route_experts = nullptr;
  if (needs_row_use(problem.weights.first.format, problem.x)) {
    route_experts = call.allocate<int32_t>(routes);
    for (const bool clears : {true, false}) {
      const MarkParams marks{p.routing, most_tokens, route_experts, clears};
      call.launcher.run(mark_routes, {dim3(std::min(p.routing.most_tiles, 1024)), kSumThreads}, marks);
    }
  }
  call.multiply(launch, p, problem.weights, problem.x, route_experts, problem.y, problem.y_stride);
}

void fused_moe_cuda(const FusedMoeProblem& problem, int64_t plan, int device, void* stream,
                    const AllocateScratch& allocate) {
  const ExpertCall call(plan, device, stream, allocate);
  const int routes = problem.tokens * problem.top_k, experts = problem.w13.count;
  const int local_routes =
      problem.expert_map ? ceil_div(int64_t{routes} * experts, std::max(experts, problem.global_experts)) : routes;
  const PreparedLaunch up = call.plan(problem.w13, problem.x, local_routes);
  const PreparedLaunch down = call.plan(problem.w2, problem.hidden, local_routes);
  const RouterIds router{problem.topk_ids, problem.expert_map, problem.global_experts, experts};

  ExpertParams p{};
  p.routing = {.kind = Routing::kDirect, .route_count = routes, .most_tiles = routes, .router = router};
  int32_t* route_experts = nullptr;
  TileList down_list{};
  if (is_sorting_worthwhile(problem) || needs_row_use(problem.w13.first.format, problem.x) ||
      needs_row_use(problem.w2.first.format, problem.hidden)) {
    const int up_tokens = up.params.tile.stage_tokens, down_tokens = down.params.tile.stage_tokens;
    const TileList up_list = call.allocate_list(routes, experts, up_tokens, 2 * size_t(routes));
    down_list = down_tokens == up_tokens ? up_list : call.allocate_list(routes, experts, down_tokens);
    int32_t* sorted_routes = up_list.count + 1;
    route_experts = sorted_routes + routes;
    const int ctas = std::min(ceil_div(routes, kRoutingThreads), 32);
    call.launcher.run(sort_routes, routing_grid(ctas, std::max(routes, experts), experts),
                      SortParams{router, routes, sorted_routes, route_experts, {up_list, down_list}});
    use_list(p, up_list);
    p.routing.routes = sorted_routes;
  }

  // Both have a row for each route.
  const int n = problem.w2.first.shape.n, vectors = ceil_div(n, kVectorValues);
  const int hidden_vectors = ceil_div(problem.w2.first.shape.k, kVectorValues);
  uint4* const terms = call.allocate<uint4>(size_t(routes) * (vectors + hidden_vectors));
  uint4* const hidden_rows = terms + size_t(routes) * vectors;

  p.top_k = problem.top_k;
  p.activation = problem.activation;
  p.weight_on_input = true;
  p.route_weights = problem.weight_on_input ? problem.topk_weights : nullptr;
  const bool filters = needs_row_use(problem.w13.first.format, problem.x);
  call.multiply(up, p, problem.w13, problem.x, filters ? route_experts : nullptr, hidden_rows,
                hidden_vectors * kVectorValues);

  Inputs hidden = problem.hidden;
  hidden.data = hidden_rows;
  hidden.stride = hidden_vectors * kVectorValues;
  p.top_k = 1;
  p.activation = {};
  p.routing.is_settled = true;
  if (down_list.tiles) use_list(p, down_list);
  p.weight_on_input = false;
  p.route_weights = problem.weight_on_input ? nullptr : problem.topk_weights;
  const bool skips = problem.expert_map || needs_row_use(problem.w2.first.format, hidden);
  call.multiply(down, p, problem.w2, hidden, skips ? route_experts : nullptr, terms, vectors * kVectorValues);

  const bool aligned = (reinterpret_cast<uintptr_t>(problem.y) / 2 | problem.y_stride) % kVectorValues == 0;
  const SumParams sum{terms,
                      router,
                      problem.top_k,
                      n,
                      vectors,
                      problem.w2.first.format.dtype,
                      static_cast<uint16_t*>(problem.y),
                      problem.y_stride,
                      aligned};
  call.launcher.run(add_slots, {dim3(problem.tokens, ceil_div(vectors, kSumThreads)), kSumThreads}, sum);
}

}  // namespace humming
