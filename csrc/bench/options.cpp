#include "bench/options.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "moe/problem.h"

namespace humming::bench {

const char kUsage[] = R"(Usage: humming_bench KIND [options]

Checks one of Humming's operations against the CPU back end, and then times it with a cold L2 cache.

Kinds:
  gemm       y = x W^T, for a weight of N rows and K columns
  experts    one such product for each of a token's top_k experts
  moe        a whole SiLU-gated layer; N is the intermediate and K the hidden size
  quantize   the activation quantizer alone, on rows of K columns
  repack     from standard tensors to the packed layout

Options (the first three take lists, separated by commas):
  --format=NAME      as in QuantConfig.parse; default int4-g128, and fp8-afp8 for quantize
  --shape=NxK        each at least 64; default 4096x4096, and 768x2048 with experts; K alone for quantize
  --tokens=M         default 1,16,256,4096
  --experts=E        default 128
  --top_k=T          default 8
  --dtype=TYPE       bfloat16 (default) or float16
  --plan=FIELD=N,..  forces family (wgmma, upright, gemv or mma.sync), tokens, row_groups, k_groups, split,
                     multicast, residency, weight_stages, x_stages, batch_invariant, stream_k or
                     fast_accumulation; the rest is planned
  --device=DEVICE    cuda (default; CUDA_VISIBLE_DEVICES chooses the GPU) or cpu
  --peak_gbps=N      the device's limits, in place of those that follow from its clocks
  --peak_tflops=N
  --benchmark_format=json, --benchmark_out=FILE, --benchmark_repetitions=N and Google Benchmark's other flags

Examples:
  humming_bench gemm --format=int4-g128,nvfp4 --shape=28672x4096 --tokens=1,64
  humming_bench gemm --tokens=16 --plan=family=mma.sync,split=2 --benchmark_format=json
  humming_bench moe --format=mxfp4 --shape=2880x2880 --experts=32 --top_k=4
  humming_bench quantize --format=fp8-afp8-ag128 --shape=14336 --tokens=4096
)";

namespace {

// The tolerance is a share of a row's root mean square, which takes enough rows and columns to be steady.
constexpr int kFewestFeatures = 64;
constexpr int64_t kMostWeights = int64_t{1} << 34, kMostActivations = int64_t{1} << 31;

int read_number(const std::string& what, const std::string& text, int least, int64_t most) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  HUMMING_REQUIRE(error == std::errc() && end == text.data() + text.size() && value >= least && value <= most, what,
                  " must be an integer from ", least, " to ", most, ", got '", text, "'");
  return value;
}

int read_choice(const std::string& what, const std::string& text, const std::string& choices) {
  const std::vector<std::string> names = split(choices, '|');
  const auto found = std::ranges::find(names, text);
  HUMMING_REQUIRE(found != names.end(), what, " must be one of ", choices, ", got '", text, "'");
  return found - names.begin();
}

int64_t read_plan(const std::string& text) {
  std::string names;
  for (const PlanField& field : kPlanFields) names += concat(names.empty() ? "" : "|", field.name);
  Plan plan{};
  for (const std::string& entry : split(text, ',')) {
    const std::vector<std::string> sides = split(entry, '=');
    HUMMING_REQUIRE(sides.size() == 2, "--plan looks like family=wgmma,split=2, got '", text, "'");
    const PlanField& field = kPlanFields[read_choice("a field of --plan", sides[0], names)];
    const bool named = field.member == &Plan::family && !(sides[1] >= "1" && sides[1] <= "3");
    plan.*field.member = named ? 1 + read_choice("family", sides[1], "mma.sync|wgmma|upright|gemv")
                               : read_number(field.name, sides[1], 0, (1 << field.width) - 1);
  }
  return plan.code();
}

void check_sizes(const Workload& work, int most_tokens) {
  const InputFormat& input = work.format.input;
  for (const int columns : {work.k, work.kind == Kind::kMoe ? work.n : work.k}) {
    HUMMING_REQUIRE(columns % (1 << input.log2_hadamard) == 0, "rotated blocks of ", 1 << input.log2_hadamard,
                    " must fill a row, got ", columns, " columns");
    HUMMING_REQUIRE(input.type != InputType::kInt8 || columns <= kMaxInt8Columns, "int8 activations take at most ",
                    kMaxInt8Columns, " columns, got ", columns);
  }
  HUMMING_REQUIRE(work.kind != Kind::kQuantize || input != InputFormat{},
                  "quantize needs a format that changes activations, such as fp8-afp8 or int8-aint8, got ", work.name);
  HUMMING_REQUIRE(int64_t{work.n} * work.k * std::max(work.experts, 1) <= kMostWeights, work.name, " has more than ",
                  kMostWeights, " weights");
  HUMMING_REQUIRE(int64_t{most_tokens} * work.top_k <= kMostActivations / std::max(work.n, work.k), work.name, " at ",
                  most_tokens, " tokens has more than ", kMostActivations, " activations");
}

}  // namespace

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

Options parse_options(const std::vector<std::string>& arguments) {
  std::vector<std::string> words;
  std::map<std::string, std::string> given;
  for (size_t at = 0; at < arguments.size(); ++at) {
    const std::string& argument = arguments[at];
    const size_t equals = argument.find('=');
    if (!argument.starts_with("--")) {
      words.push_back(argument);
    } else if (equals != std::string::npos) {
      given[argument.substr(0, equals)] = argument.substr(equals + 1);
    } else {
      given[argument] = ++at < arguments.size() ? arguments[at] : "";
    }
  }
  const auto take = [&](const char* name, const char* otherwise) -> std::string {
    const auto entry = given.extract(name);
    return entry ? entry.mapped() : otherwise;
  };
  HUMMING_REQUIRE(words.size() == 1, "give one kind, as in 'humming_bench gemm'; --help lists them");
  const Kind kind = Kind(read_choice("the kind", words[0], "gemm|experts|moe|quantize|repack"));
  const bool routed = kind == Kind::kExperts || kind == Kind::kMoe;

  Options options{};
  for (const std::string& text : split(kind == Kind::kRepack ? "1" : take("--tokens", "1,16,256,4096"), ',')) {
    options.tokens.push_back(read_number("--tokens", text, 1, kMaxTokens));
  }
  options.on_cpu = read_choice("--device", take("--device", "cuda"), "cuda|cpu");
  if (routed || kind == Kind::kGemm) options.plan = read_plan(take("--plan", "split=0"));
  HUMMING_REQUIRE(!options.plan || !options.on_cpu, "--plan needs --device=cuda: the CPU back end has no plans");
  options.peak_gbps = read_number("--peak_gbps", take("--peak_gbps", "0"), 0, 1 << 20);
  options.peak_tflops = read_number("--peak_tflops", take("--peak_tflops", "0"), 0, 1 << 20);

  const auto dtype = FloatType(read_choice("--dtype", take("--dtype", "bfloat16"), "float16|bfloat16"));
  const int experts = routed ? read_number("--experts", take("--experts", "128"), 1, kMaxExperts) : 0;
  const int top_k = routed ? read_number("--top_k", take("--top_k", "8"), 1, experts) : 1;
  const std::string shapes = take("--shape", routed ? "768x2048" : kind == Kind::kQuantize ? "4096" : "4096x4096");
  const std::string formats = take("--format", kind == Kind::kQuantize ? "fp8-afp8" : "int4-g128");
  HUMMING_REQUIRE(given.empty(), words[0], " has no option ", given.begin()->first, "; see --help");

  for (const std::string& format : split(formats, ',')) {
    for (const std::string& shape : split(shapes, ',')) {
      const std::vector<std::string> sizes = split(shape, 'x');
      HUMMING_REQUIRE(sizes.size() == (kind == Kind::kQuantize ? 1u : 2u), "--shape looks like ",
                      kind == Kind::kQuantize ? "4096" : "6144x4096", " for ", words[0], ", got '", shape, "'");
      const int k = read_number("K", sizes.back(), kFewestFeatures, kMaxFeatures);
      const int n = kind == Kind::kQuantize ? 1 : read_number("N", sizes[0], kFewestFeatures, kMaxFeatures);
      const std::string name =
          concat(words[0], "/", format, "/", shape, routed ? concat("/", top_k, "of", experts) : "");
      options.workloads.push_back({kind, name, parse_format(format, dtype), n, k, experts, top_k});
      check_sizes(options.workloads.back(), std::ranges::max(options.tokens));
    }
  }
  return options;
}

}  // namespace humming::bench
