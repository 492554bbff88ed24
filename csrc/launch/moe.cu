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

GemmShape shape_of(const ExpertWeights& weights, const Inputs& x, int routes, int block_size) {
  const PackedWeight& weight = weights.first;
  GemmShape product{weight.format, std::max(routes, 1), weight.shape.row_blocks(), weight.shape.k_blocks};
  product.experts = weights.count;
  product.block_size = block_size;
  product.ragged = true;
  product.has_byte_scales = scales_fit_bytes(weight.format.input, x.quantized);
  return product;
}

// One call's launches.
class ExpertCall {
 public:
  ExpertCall(int64_t plan, int device, void* stream, const AllocateScratch& allocate)
      : launcher{static_cast<cudaStream_t>(stream), profile_of(device).has_clusters()},
        plan_(plan),
        device_(device),
        allocate_(allocate) {}

  // `projection` is 1 or 2 in a whole layer, whose plan may be meant for the other one.
  PreparedLaunch plan(GemmShape product, int projection = 0) const {
    Plan request = Plan::decode(plan_);
    if (projection && request.projection == projection) request.projection = 0;
    if (projection && request.projection == 3 - projection) request = {.batch_invariant = request.batch_invariant};
    return cached_launch(product, request.code(), device_);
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
    const int granule = launch.config.family == Family::kGemv ? kSwizzleBytes : kVectorBytes;
    const Preparation preparation{
        weights.first,       p.routing.route_count / p.top_k.value, x, granule, {route_experts, p.top_k.value},
        weights.table_words, launch.config.codec.takes_codes()};
    const PreparedInputs inputs = prepare_inputs(preparation, launcher, allocate_);
    static_cast<GemmParams&>(p) = launch.params;
    set_operands(p, weights.first, inputs, weights.bias, y, y_stride);
    p.weight.expert_table_words = weights.table_words;
    p.per_route = inputs.per_route;
    p.epilogue = choose_epilogue(p);
    if (launch.config.family == Family::kGemv) p.y.activation = p.activation;
    p.x.by_tma =
        p.reads_positions && launch.config.can_use_positions && !inputs.per_route && inputs.bytes % kSwizzleBytes == 0;

    HUMMING_REQUIRE(y_stride <= kMaxRowBytes / 2, "the rows of out must be at most ", kMaxRowBytes / 2,
                    " elements apart, got ", y_stride);
    const int64_t tiles = int64_t{p.schedule.n_tiles} * p.routing.most_tiles;
    HUMMING_REQUIRE(tiles <= INT32_MAX / 2, "too many routes for a weight of ", p.weight.n,
                    " rows: ", p.routing.route_count);
    p.schedule.ctas = launch.config.persistent ? std::min<int64_t>(tiles, p.schedule.ctas) : tiles;
    if (p.y.tma_stores) p.y_map = expert_output_map(p, p.routing.route_count, device_);
    p.x.m = inputs.per_route ? p.routing.route_count : p.routing.route_count / p.top_k.value;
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

// A whole layer's routes, sorted by expert. It is all null if they are not.
struct SortedRoutes {
  TileList lists[2];
  int32_t *routes, *route_experts, *route_positions;
};

SortedRoutes sort(const ExpertCall& call, const RouterIds& router, int routes, int up_tokens, int down_tokens) {
  const TileList up = call.allocate_list(routes, router.experts, up_tokens, 3 * size_t(routes));
  const TileList down = down_tokens == up_tokens ? up : call.allocate_list(routes, router.experts, down_tokens);
  int32_t* const sorted = up.count + 1;
  const SortParams p{router, routes, sorted, sorted + routes, sorted + 2 * size_t(routes), {up, down}};
  const int ctas = std::min(ceil_div(routes, kRoutingThreads), 32);
  call.launcher.run(sort_routes, routing_grid(ctas, std::max(routes, router.experts), router.experts), p);
  return {{up, down}, sorted, p.route_experts, p.route_positions};
}

void add_terms(const ExpertCall& call, const FusedMoeProblem& problem, const RouterIds& router, const uint4* terms,
               const int32_t* route_positions) {
  const int n = problem.w2.first.shape.n, vectors = ceil_div(n, kVectorValues);
  const auto is_aligned = [n](const void* rows, int64_t stride) {
    return !rows || (reinterpret_cast<uintptr_t>(rows) / 2 | stride | n) % kVectorValues == 0;
  };
  const SumParams p{
      .terms = terms,
      .router = router,
      .route_positions = route_positions,
      .top_k = problem.top_k,
      .n = n,
      .vectors = vectors,
      .dtype = problem.w2.first.format.dtype,
      .y = static_cast<uint16_t*>(problem.y),
      .y_stride = problem.y_stride,
      .residual = problem.residual,
      .residual_stride = problem.residual_stride,
      .aligned = is_aligned(problem.y, problem.y_stride) && is_aligned(problem.residual, problem.residual_stride)};
  call.launcher.run(add_slots, {dim3(problem.tokens, ceil_div(vectors, kSumThreads)), kSumThreads}, p);
}

}  // namespace

void expert_gemm_cuda(const ExpertGemmProblem& problem, int64_t plan, int device, void* stream,
                      const AllocateScratch& allocate) {
  const ExpertCall call(plan, device, stream, allocate);
  const int routes = problem.rows * problem.top_k, experts = problem.weights.count;
  const bool indexed = problem.form == ExpertForm::kIndexed;
  GemmShape product = shape_of(problem.weights, problem.x, problem.expected_routes, indexed ? problem.block_size : 0);
  product.ragged = indexed || !can_store_by_tma(problem.y, problem.y_stride, problem.weights.first.shape.n);
  const PreparedLaunch launch = call.plan(product);
  const int most_tokens = launch.params.tile.stage_tokens;

  ExpertParams p{};
  p.top_k = problem.top_k;
  p.route_weights = problem.route_weights;
  p.routing.route_count = routes;
  p.routing.router.experts = experts;
  if (indexed) {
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
    p.reads_positions = true;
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
  const RouterIds router{problem.topk_ids, problem.expert_map, problem.global_experts, experts};
  const int n = problem.w2.first.shape.n;

  // Some formats must know which rows are in use, and the sort finds that out. Without it, each route is a block.
  const bool filters_x = needs_row_use(problem.w13.first.format, problem.x);
  const bool filters_hidden = needs_row_use(problem.w2.first.format, problem.hidden);
  const bool sorts = is_sorting_worthwhile(problem) || filters_x || filters_hidden;
  GemmShape down_shape = shape_of(problem.w2, problem.hidden, local_routes, sorts ? 0 : 1);
  down_shape.ragged = !sorts || n % kBlockRows != 0;
  const PreparedLaunch up = call.plan(shape_of(problem.w13, problem.x, local_routes, down_shape.block_size), 1);
  const PreparedLaunch down = call.plan(down_shape, 2);
  const SortedRoutes sorted =
      sorts ? sort(call, router, routes, up.params.tile.stage_tokens, down.params.tile.stage_tokens) : SortedRoutes{};

  // Both have a row for each route.
  const int vectors = ceil_div(n, kVectorValues), hidden_vectors = ceil_div(problem.w2.first.shape.k, kVectorValues);
  uint4* const terms = call.allocate<uint4>(size_t(routes) * (vectors + hidden_vectors));
  uint4* const hidden_rows = terms + size_t(routes) * vectors;

  // The hidden rows lie in the order of their experts, unless something needs to find them by their routes.
  // A TokenEntry holds a route or a position, but not both. w13 needs the route to find a weight or a reordered x.
  const bool w13_needs_routes = problem.weight_on_input || problem.w13.first.order;
  const bool skips_hidden = filters_hidden || (problem.expert_map && problem.w2.first.format.input != InputFormat{});
  const bool sorts_hidden = sorts && !skips_hidden && !w13_needs_routes;

  ExpertParams p{};
  p.routing = {
      .kind = Routing::kDirect, .route_count = routes, .most_tiles = routes, .routes = sorted.routes, .router = router};
  if (sorts) use_list(p, sorted.lists[0]);
  p.top_k = problem.top_k;
  p.writes_positions = sorts_hidden;
  p.activation = problem.activation;
  p.weight_on_input = true;
  p.route_weights = problem.weight_on_input ? problem.topk_weights : nullptr;
  call.multiply(up, p, problem.w13, problem.x, filters_x ? sorted.route_experts : nullptr, hidden_rows,
                hidden_vectors * kVectorValues);

  Inputs hidden = problem.hidden;
  hidden.data = hidden_rows;
  hidden.stride = hidden_vectors * kVectorValues;
  if (sorts) use_list(p, sorted.lists[1]);
  p.routing.is_settled = true;
  p.top_k = 1;
  p.reads_positions = sorts_hidden;
  p.writes_positions = false;
  p.activation = {};
  p.weight_on_input = false;
  p.route_weights = problem.weight_on_input ? nullptr : problem.topk_weights;
  call.multiply(down, p, problem.w2, hidden, skips_hidden ? sorted.route_experts : nullptr, terms,
                vectors * kVectorValues);

  add_terms(call, problem, router, terms, down.params.y.tma_stores ? sorted.route_positions : nullptr);
}

}  // namespace humming
