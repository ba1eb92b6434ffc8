#include "measure/random_checkpoint.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/sizes.h"
#include "measure/random_model.h"

namespace sfi {
namespace {

constexpr int64_t kTensorAlignment = 64;  // in elements

bool has_unit_values(const TensorSpec& spec) {
  return spec.is_vector() || spec.role == Role::embedding;
}

// Repeating a stretch of noise is far quicker than drawing each value. Its length is prime, so the
// rows of a matrix differ.
std::vector<Bf16> repeated_noise(int64_t count, double spread) {
  const std::vector<Bf16> noise = random_bf16(std::min<int64_t>(count, 1'000'003), spread, 0);
  std::vector<Bf16> values;
  values.reserve(count);
  while (std::ssize(values) < count) {
    values.insert(values.end(), noise.begin(),
                  noise.begin() + std::min(std::ssize(noise), count - std::ssize(values)));
  }
  return values;
}

// Only its size matters: no text is encoded.
Tokenizer tokenizer_of_size(int64_t size) {
  const Json settings{
      {"model", {{"type", "BPE"}, {"vocab", {{"a", size - 1}}}, {"merges", Json::array()}}},
      {"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}}}};
  return Tokenizer({settings, "the tokenizer for random weights"});
}

}  // namespace

RandomCheckpoint::RandomCheckpoint(const ModelConfig& config, bool shares_memory)
    : config_(config) {
  const std::vector<TensorSpec> specs = list_tensors(config);
  std::vector<int64_t> starts;
  int64_t num_unit = 0;
  int64_t num_small = 0;
  int64_t num_codes = 0;
  for (const TensorSpec& spec : specs) {
    int64_t& count = has_unit_values(spec) ? num_unit : num_small;
    starts.push_back(shares_memory ? kTensorAlignment * std::ssize(starts) : count);
    const int64_t size = is_quantized(spec) ? spec.rows : spec.size();
    count = std::max(count, round_up(starts.back() + size, kTensorAlignment));
    if (is_quantized(spec)) num_codes = std::max(num_codes, spec.size());
  }
  // In FP8, magnitudes from 0.5 to 2. In MXFP4, up to 6.
  codes_ =
      config.fp8 ? random_bytes(num_codes, 0x30, 0x8F, 0) : random_bytes(num_codes, 0, 0xFF, 0);
  fp8_scale_ = 1 / std::sqrt(static_cast<float>(config.hidden_size));
  exponents_.assign(num_codes / kFp4Block, static_cast<std::byte>(126 + std::ilogb(fp8_scale_)));
  unit_values_ = repeated_noise(num_unit, 1);
  small_values_ = repeated_noise(num_small, 1 / std::sqrt(static_cast<double>(config.hidden_size)));
  for (size_t i = 0; i < specs.size(); ++i) {
    const TensorSpec& spec = specs[i];
    const auto tensor = [&](int64_t rows, int64_t columns) {
      const std::span values(has_unit_values(spec) ? unit_values_ : small_values_);
      return HostTensor{DType::bf16, rows, columns,
                        std::as_bytes(values.subspan(starts[i], rows * columns))};
    };
    weights_.tensors.push_back(
        is_quantized(spec) ? quantized(spec) : HostWeight{spec, tensor(spec.rows, spec.columns)});
    if (spec.has_bias) weights_.tensors.back().bias = tensor(1, spec.rows);
  }
}

bool RandomCheckpoint::is_quantized(const TensorSpec& spec) const {
  return config_.fp8 ? spec.is_projection() : spec.expert && config_.experts()->is_mxfp4;
}

HostWeight RandomCheckpoint::quantized(const TensorSpec& spec) const {
  const DType type = config_.fp8 ? DType::fp8 : DType::mxfp4;
  HostWeight weight{
      spec, {type, spec.rows, spec.columns, std::span(codes_).first(size_of(type, spec.size()))}};
  if (config_.fp8) {
    weight.scales = {{DType::f32, 1, 1, std::as_bytes(std::span(&fp8_scale_, 1))},
                     spec.rows,
                     spec.columns,
                     0,
                     config_.fp8->scale_shift()};
  } else {
    weight.scales = StoredScales{{DType::int8, spec.rows, spec.columns / kFp4Block, exponents_}};
    weight.interleaving.emplace();
  }
  return weight;
}

std::unique_ptr<Checkpoint> RandomCheckpoint::open() const {
  return std::make_unique<Checkpoint>(config_, weights_, tokenizer_of_size(config_.vocab_size));
}

}  // namespace sfi
