#include "model/key_factors.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sfi {
namespace {

// A pair counts as at least this share of its head's mean square, so that unused ones have factors.
constexpr double kLeastShare = 0x1p-24;
constexpr int kLargestFactorExponent = 24;

std::vector<double> squared_elements(const HostTensor& tensor) {
  std::vector<double> squares(tensor.rows * tensor.columns);
  with_elements(tensor.type, tensor.bytes.data(), [&](const auto* elements) {
    for (size_t i = 0; i < squares.size(); ++i)
      squares[i] = double{to_float(elements[i])} * to_float(elements[i]);
  });
  return squares;
}

double mean_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// The mean square of each output, if the inputs are independent with the mean squares `inputs`.
std::vector<double> output_squares(const HostWeight& projection,
                                   const std::vector<double>& inputs) {
  const HostTensor& matrix = projection.values;
  std::vector<double> outputs =
      projection.bias ? squared_elements(*projection.bias) : std::vector<double>(matrix.rows);
  const Scales scales = matrix.scales();
  with_elements(matrix.type, matrix.bytes.data(), [&](const auto* elements) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      double sum = 0;
      for (int64_t column = 0; const double input : inputs) {
        const double weight = double{scales.at(row, column++)} * to_float(*elements++);
        sum += weight * weight * input;
      }
      outputs[row] += sum;
    }
  });
  return outputs;
}

// [KV head][rotary pair]: the mean square of the queries or keys. Rotation mixes a pair's channels.
std::vector<double> pair_squares(const HeadShape& heads, const std::vector<double>& channels,
                                 const HostWeight* norm) {
  const int64_t size = heads.head_dim;
  const int64_t num_heads = std::ssize(channels) / size;
  const int64_t group_size = num_heads / heads.num_kv_heads;
  const std::vector<double> gains =
      norm != nullptr ? squared_elements(norm->values) : std::vector<double>(size, 1);
  std::vector<double> pairs(heads.key_size() / 2);
  for (int64_t head = 0; head < num_heads; ++head) {
    const auto own = std::span(channels).subspan(head * size, size);
    const double divisor =
        (norm != nullptr ? mean_of(own) : 1) * static_cast<double>(2 * group_size);
    for (int64_t i = 0; i < size && divisor > 0; ++i) {
      pairs[head / group_size * (size / 2) + i % (size / 2)] += own[i] * gains[i] / divisor;
    }
  }
  for (int64_t first = 0; first < std::ssize(pairs); first += size / 2) {
    const auto own = std::span(pairs).subspan(first, size / 2);
    const double least = kLeastShare * mean_of(own);
    for (double& pair : own) pair = std::max(pair, least);
  }
  return pairs;
}

// The power of two nearest to the fourth root. It takes no logarithm, which libraries round apart.
float factor_for(double ratio) {
  if (!std::isnormal(ratio)) return 1;
  const int exponent = (std::ilogb(ratio) + 2) >> 2;
  return std::ldexp(1.0F, std::clamp(exponent, -kLargestFactorExponent, kLargestFactorExponent));
}

}  // namespace

std::vector<float> key_factors(const HeadShape& heads, const HostWeights& weights, int layer) {
  const std::vector<double> inputs =
      squared_elements(weights.at(Role::attention_norm, layer).values);
  const auto squares_of = [&](Role projection, Role norm) {
    std::vector<double> channels = output_squares(weights.at(projection, layer), inputs);
    if (std::ssize(channels) > heads.query_size()) {  // each head is followed by its gate
      for (int64_t i = 0; i < heads.query_size(); ++i)
        channels[i] = channels[i + i / heads.head_dim * heads.head_dim];
      channels.resize(heads.query_size());
    }
    return pair_squares(heads, channels, weights.find(norm, layer));
  };
  const std::vector<double> keys = squares_of(Role::key, Role::key_norm);
  const std::vector<double> queries = squares_of(Role::query, Role::query_norm);
  std::vector<float> factors(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) factors[i] = factor_for(keys[i] / queries[i]);
  return factors;
}

}  // namespace sfi
