#include "bench/cases.h"

#include <algorithm>
#include <set>

namespace humming::bench {
namespace {

// As in benchmarks/run.py, but for the cap, which keeps the graphs of tiny operands short.
constexpr size_t kColdBytes = 200 << 20;
constexpr int kFewestJobs = 16, kMostCopies = 4096;

constexpr size_t kAlignment = 512;

template <class Element>
std::vector<Element> take_rows(const std::vector<Element>& matrix, size_t width, const std::vector<int>& rows) {
  std::vector<Element> taken(rows.size() * width);
  for (size_t at = 0; at < rows.size(); ++at) std::copy_n(&matrix[rows[at] * width], width, &taken[at * width]);
  return taken;
}

}  // namespace

class Case::Stager : public Staged {
 public:
  Stager(const Case& source, Device& device, int m, const std::vector<int>& tokens, bool rotate)
      : Staged{},
        work_(source.work),
        stacks_(source.stacks_),
        device_(device),
        batch_(m),
        tokens_(tokens),
        m_(tokens.size()),
        rotate_(rotate) {}

  void gemm() {
    const std::vector<ExpertWeights> weights = place_weights()[0];
    const Inputs x = place_inputs();
    allocate_result(size_t{2} * m_ * work_.n);
    for (int at = 0; at < job_count(); ++at) {
      jobs.push_back(GemmProblem{weights[at % copies_].first, m_, x, nullptr, result, work_.n});
    }
    count_products(1);
  }

  void experts() {
    const int routes = m_ * work_.top_k, block_size = routes <= 20 * work_.experts ? 32 : 128;  // as vLLM is told
    const std::vector<ExpertWeights> weights = place_weights(block_size)[0];
    ExpertGemmProblem problem{.rows = m_,
                              .x = place_inputs(),
                              .y_stride = work_.n,
                              .expected_routes = routes,
                              .form = ExpertForm::kIndexed,
                              .top_k = work_.top_k,
                              .block_size = block_size};
    problem.y = allocate_result(size_t{2} * routes * work_.n);
    std::vector<ExpertGemmProblem> routed;
    for (const RandomRouting& routing : make_routings()) {
      std::vector<std::vector<int32_t>> routes_of(work_.experts);
      for (int route = 0; route < routes; ++route) routes_of[routing.ids[route]].push_back(route);
      std::vector<int32_t> sorted, block_experts;
      for (int expert = 0; expert < work_.experts; ++expert) {
        sorted.insert(sorted.end(), routes_of[expert].begin(), routes_of[expert].end());
        sorted.resize(round_up(sorted.size(), block_size), routes);
        block_experts.resize(sorted.size() / block_size, expert);
      }
      problem.sorted_length = sorted.size();
      problem.blocks = block_experts.size();
      problem.sorted_routes = upload(sorted);
      problem.block_experts = upload(block_experts);
      problem.used_length = upload(std::vector{problem.sorted_length});
      routed.push_back(problem);
    }
    for (int at = 0; at < job_count(); ++at) {
      problem = routed[at % routed.size()];
      problem.weights = weights[at % copies_];
      jobs.push_back(problem);
    }
    count_products(touched_experts_);
  }

  void moe() {
    const auto weights = place_weights();
    FusedMoeProblem problem{.activation = {ActivationKind::kSilu, Gating::kInterleaved},
                            .tokens = m_,
                            .top_k = work_.top_k,
                            .x = place_inputs(),
                            .global_experts = work_.experts,
                            .y_stride = work_.k};
    problem.hidden = static_scale(8 * kWeightDeviation * kWeightDeviation * work_.k);  // gate times up
    problem.y = allocate_result(size_t{2} * m_ * work_.k);
    std::vector<FusedMoeProblem> routed;
    for (const RandomRouting& routing : make_routings()) {
      problem.topk_ids = {upload(routing.ids), false};
      problem.topk_weights = upload(routing.weights);
      routed.push_back(problem);
    }
    for (int at = 0; at < job_count(); ++at) {
      problem = routed[at % routed.size()];
      problem.w13 = weights[0][at % copies_];
      problem.w2 = weights[1][at % copies_];
      jobs.push_back(problem);
    }
    count_products(touched_experts_);
  }

  // The result is | codes | scales |.
  void quantize() {
    const InputFormat& format = work_.format.input;
    const int k = work_.k, row_scales = format.has_one_scale() ? 0 : format.groups(k);
    const std::vector<uint16_t> x = activations();
    const size_t scales_at = round_up(x.size() * format.element_bytes(), 16);
    result_bytes = scales_at + sizeof(float) * std::max<size_t>(size_t(m_) * row_scales, 1);
    bytes = 2 * x.size() + result_bytes;
    choose_copies(bytes);
    const std::vector<char*> sources = replicate(x.data(), 2 * x.size()), results = replicate(nullptr, result_bytes);
    result = results[0];
    Inputs inputs = static_scale(kLargestInput);
    for (int at = 0; at < job_count(); ++at) {
      char* to = results[at % copies_];
      inputs.data = sources[at % copies_];
      inputs.stride = k;
      const InputScales scales{reinterpret_cast<float*>(to + scales_at), row_scales, format.group_size() != 0};
      jobs.push_back(InputPass{format,
                               work_.format.dtype,
                               {},
                               m_,
                               k,
                               inputs,
                               to,
                               k,
                               k,
                               format.scale == InputScale::kStatic ? inputs.scales : scales});
    }
  }

  void repack() {
    const RandomWeight weight(work_.format, work_.n, work_.k, 0);
    result_bytes = weight.packed_bytes;
    bytes = weight.tensors.size() + result_bytes;
    choose_copies(bytes);
    const std::vector<char*> sources = replicate(weight.tensors.data(), weight.tensors.size());
    const std::vector<char*> results = replicate(nullptr, result_bytes);
    result = results[0];
    for (int at = 0; at < job_count(); ++at)
      jobs.push_back(weight.repack(sources[at % copies_], results[at % copies_]));
  }

 private:
  static constexpr double kLargestInput = 5;  // deviations that a static scale leaves room for

  char* allocate(size_t size) { return memory.emplace_back(device_.allocate(size)).get(); }
  char* allocate_result(size_t size) { return result = allocate(result_bytes = size); }

  template <class Element>
  const Element* upload(const std::vector<Element>& values) {
    char* to = allocate(values.size() * sizeof(Element));
    device_.copy(to, values.data(), values.size() * sizeof(Element));
    return reinterpret_cast<Element*>(to);
  }

  void choose_copies(size_t size) {
    if (!rotate_) return;
    copies_ = std::min<size_t>(ceil_div(kColdBytes, size), kMostCopies);
    if (copies_ * size < kColdBytes) label = concat("L2 may be warm: only ", copies_ * size >> 20, " MiB rotate. ");
  }

  int job_count() const { return rotate_ ? round_up(kFewestJobs, copies_) : 1; }

  // Copies of `data`, or as many places for results if it is null.
  std::vector<char*> replicate(const void* data, size_t size) {
    const size_t stride = round_up(size, kAlignment);
    char* first = allocate(copies_ * stride);
    std::vector<char*> places;
    for (int at = 0; at < copies_; ++at) {
      places.push_back(first + at * stride);
      if (data) device_.copy(places[at], at ? first : data, size);
    }
    return places;
  }

  // [stack][copy]
  std::vector<std::vector<ExpertWeights>> place_weights(int block_size = 0) {
    size_t size = 0;
    for (const Stack& stack : stacks_) size += stack.standard_bytes * std::max(work_.experts, 1);
    choose_copies(size);
    std::vector<std::vector<ExpertWeights>> placed;
    for (const Stack& stack : stacks_) {
      PackedWeight first = stack.first;
      const bool preparable = !work_.experts && ctas_can_prepare(first.format) && work_.k % 8 == 0;
      if (const auto launch = device_.launch_for({first.format, m_ * work_.top_k, first.shape.row_blocks(),
                                                  first.shape.k_blocks, preparable, work_.experts, block_size})) {
        label += concat(placed.empty() ? "" : " ", launch->plan.describe());
      }
      placed.emplace_back();
      for (char* place : replicate(stack.packed.data(), stack.packed.size())) {
        first.tiles = reinterpret_cast<uint32_t*>(place);
        first.tables = reinterpret_cast<float*>(place + stack.tables_at);
        placed.back().push_back({first, work_.experts, int64_t{kRowTables} * first.shape.padded_n()});
      }
    }
    return placed;
  }

  std::vector<uint16_t> activations() const {
    return take_rows(random_activations(work_.format.dtype, batch_, work_.k), work_.k, tokens_);
  }

  // Inputs without data, and with the scale and the zero point if the format has them.
  Inputs static_scale(double largest) {
    const InputFormat& format = work_.format.input;
    if (format.scale != InputScale::kStatic) return {};
    return {.scales = {upload(std::vector{float(largest / largest_code(format.type))})},
            .zero_point = format.zero_point ? upload(std::vector<int32_t>{3}) : nullptr};
  }

  Inputs place_inputs() {
    Inputs x = static_scale(kLargestInput);
    x.data = upload(activations());
    x.stride = work_.k;
    return x;
  }

  std::vector<RandomRouting> make_routings() {
    std::vector<RandomRouting> routings;
    const int count = rotate_ ? kFewestJobs : 1;
    for (int seed = 0; seed < count; ++seed) {
      RandomRouting& routing = routings.emplace_back(batch_, work_.experts, work_.top_k, seed);
      routing.ids = take_rows(routing.ids, work_.top_k, tokens_);
      routing.weights = take_rows(routing.weights, work_.top_k, tokens_);
      touched_experts_ += std::set(routing.ids.begin(), routing.ids.end()).size() / double(count);
    }
    return routings;
  }

  void count_products(double weights_read) {
    bytes = 2.0 * m_ * work_.k + result_bytes;
    for (const Stack& stack : stacks_) {
      bytes += weights_read * stack.standard_bytes;
      flops += 2.0 * m_ * work_.top_k * stack.first.shape.n * stack.first.shape.k;
    }
  }

  const Workload& work_;
  const std::vector<Stack>& stacks_;
  Device& device_;
  const int batch_;
  const std::vector<int>& tokens_;
  const int m_;
  const bool rotate_;
  int copies_ = 1;
  double touched_experts_ = 0;
};

Case::Case(const Workload& work) : work(work) {
  if (work.kind == Kind::kQuantize || work.kind == Kind::kRepack) return;
  stacks_.push_back(make_stack(work.kind == Kind::kMoe ? 2 * work.n : work.n, work.k));
  if (work.kind == Kind::kMoe) stacks_.push_back(make_stack(work.k, work.n));
}

Case::Stack Case::make_stack(int n, int k) const {
  const size_t count = std::max(work.experts, 1);
  Stack stack{};
  for (size_t index = 0; index < count; ++index) {
    RandomWeight weight(work.format, n, k, stacks_.size() * count + index);
    const size_t table_bytes = weight.packed_bytes - weight.tile_bytes;
    stack.packed.resize(count * weight.packed_bytes);
    stack.tables_at = count * weight.tile_bytes;
    stack.standard_bytes = weight.tensors.size();
    Repack job = weight.repack(weight.tensors.data(), &stack.packed[index * weight.tile_bytes]);
    job.result.tables = reinterpret_cast<float*>(&stack.packed[stack.tables_at + index * table_bytes]);
    CpuDevice().run(job);
    stack.first = {weight.format, weight.shape};
  }
  // humming/experts.py packs block scales row by row, and so kernels cannot count on equal neighbours.
  if (work.experts) stack.first.format.group_size_n = 1;
  return stack;
}

Staged Case::stage(Device& device, int m, const std::vector<int>& tokens, bool rotate) const {
  constexpr void (Stager::* kStages[])() = {&Stager::gemm, &Stager::experts, &Stager::moe, &Stager::quantize,
                                            &Stager::repack};
  Stager stager(*this, device, m, tokens, rotate);
  (stager.*kStages[int(work.kind)])();
  return stager;
}

}  // namespace humming::bench
