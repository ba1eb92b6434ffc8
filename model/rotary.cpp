#include "model/rotary.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "common/error.h"

namespace sfi {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kMaxFactor = 1e6;

// Moves `frequency` a share of the way to its value in a context `factor` times as long.
void stretch(double& frequency, double factor, double share) {
  frequency *= 1 - std::clamp(share, 0.0, 1.0) * (1 - 1 / factor);
}

void scale_llama3(const JsonField& settings, double factor, double original, Rotary& rotary) {
  const double low = settings.at("low_freq_factor").number(1e-6, kMaxFactor);
  const double high = settings.at("high_freq_factor").number(low, kMaxFactor);
  for (double& frequency : rotary.frequencies) {
    const double turns = original * frequency / kTurn;
    stretch(frequency, factor, (high - turns) / std::max(high - low, 1e-12));
  }
}

double yarn_magnitude(const JsonField& settings, double factor) {
  const auto magnitude = [&](double weight) { return 1 + 0.1 * weight * std::log(factor); };
  const double own = settings.number_or("mscale", 0, 0, 100);
  const double all = settings.number_or("mscale_all_dim", 0, 0, 100);
  const double implied = own > 0 && all > 0 ? magnitude(own) / magnitude(all) : magnitude(1);
  return settings.number_or("attention_factor", implied, 1e-3, 100);
}

void scale_yarn(const JsonField& settings, double factor, double original, double theta,
                Rotary& rotary) {
  const auto pairs = static_cast<double>(rotary.frequencies.size());
  // The index of the pair that turns `turns` times over the original context.
  const auto pair_turning = [&](double turns) {
    return pairs * std::log(original / (turns * kTurn)) / std::log(theta);
  };
  double low = pair_turning(settings.number_or("beta_fast", 32, 1e-6, kMaxFactor));
  double high = pair_turning(settings.number_or("beta_slow", 1, 1e-6, kMaxFactor));
  if (settings.boolean_or("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  const double width = high == low ? 0.001 : high - low;
  for (size_t i = 0; i < rotary.frequencies.size(); ++i) {
    stretch(rotary.frequencies[i], factor, (static_cast<double>(i) - low) / width);
  }
  rotary.magnitude = yarn_magnitude(settings, factor);
}

// As in transformers, the config's top level wins over its own scaling. The user's wins over both.
double original_positions(const JsonField& config, const JsonField& settings, bool overrides,
                          double trained) {
  const auto read = [](const JsonField& place, double fallback) {
    return place.number_or("original_max_position_embeddings", fallback, 1, kMaxPositions);
  };
  return overrides ? read(settings, read(config, trained)) : read(config, read(settings, trained));
}

// Empty for the default scheme, which scales nothing.
std::optional<JsonField> scheme_of(const JsonField& settings, bool overrides) {
  std::optional<JsonField> type = settings.find("rope_type");
  if (!type) type = settings.find("type");
  if (!type && (overrides || settings.find("factor"))) type = settings.at("rope_type");
  if (type && type->string() == "default") return std::nullopt;
  return type;
}

bool is_supported_scheme(const std::string& scheme) {
  return scheme == "linear" || scheme == "llama3" || scheme == "yarn";
}

// YaRN's factor may be left to the ratio of the two lengths.
double own_factor(const JsonField& config, const JsonField& settings, const std::string& scheme,
                  double trained) {
  if (scheme != "yarn" || settings.find("factor"))
    return settings.at("factor").number(1, kMaxFactor);
  return std::max(trained / original_positions(config, settings, false, trained), 1.0);
}

void apply_scaling(const JsonField& config, const JsonField& settings, double theta, bool overrides,
                   Rotary& rotary) {
  const std::optional<JsonField> type = scheme_of(settings, overrides);
  if (!type) return;
  const std::string& scheme = type->string();
  if (!is_supported_scheme(scheme)) {
    type->reject_as_not("a supported rotary scheme (default, linear, llama3 or yarn)");
  }

  rotary.is_scaled = true;
  const auto trained = static_cast<double>(rotary.max_positions);
  const double original =
      original_positions(scheme == "linear" ? settings : config, settings, overrides, trained);
  const double factor = overrides ? settings.at("factor").number(1, kMaxFactor)
                                  : own_factor(config, settings, scheme, trained);
  if (scheme == "linear") {
    for (double& frequency : rotary.frequencies) frequency /= factor;
  } else if (scheme == "llama3") {
    scale_llama3(settings, factor, original, rotary);
  } else {
    scale_yarn(settings, factor, original, theta, rotary);
  }
  // Llama 3 configs state the scaled length, and their factor can imply more than was trained.
  if (scheme != "llama3" || overrides) {
    rotary.max_positions =
        static_cast<int64_t>(std::clamp<double>(original * factor, trained, kMaxPositions));
  }
}

// The checkpoint was trained with its `own` scaling, so the `user` may only stretch that further.
// The result is what transformers gives with the user's keys written into the config's scaling.
void extend_scaling(const JsonField& config, const JsonField& own, const JsonField& user,
                    double theta, Rotary& rotary) {
  const std::optional<JsonField> own_type = scheme_of(own, false);
  const std::optional<JsonField> user_type = scheme_of(user, true);
  // Dynamic scaling changes nothing within the trained length, so nothing is lost with it.
  if (!own_type || !user_type || own_type->string() == "dynamic") {
    apply_scaling(config, user, theta, true, rotary);
    return;
  }
  const std::string& scheme = own_type->string();
  if (!is_supported_scheme(scheme)) {
    refuse(
        "--rope-scaling would drop the checkpoint's own {} scaling, which sfi does not support. To "
        "run without it, remove it from a copy of config.json",
        scheme);
  }
  const auto trained = static_cast<double>(rotary.max_positions);
  const double before = own_factor(config, own, scheme, trained);
  const double factor = user.at("factor").number(1, kMaxFactor);
  const bool same_scheme = user_type->string() == scheme;
  if (!same_scheme && before == 1) {
    apply_scaling(config, user, theta, true, rotary);
    return;
  }
  if (!same_scheme || factor < before) {
    refuse(
        "--rope-scaling would {0} the checkpoint's own {1} scaling, whose factor is {2}. For {3} "
        "times the checkpoint's context, give "
        R"(--rope-scaling '{{"rope_type": "{1}", "factor": {4}}}')",
        same_scheme ? "weaken" : "drop", scheme, before, factor, before * factor);
  }
  Json merged = own.raw();
  if (scheme != "linear" && config.find("original_max_position_embeddings"))
    merged.erase("original_max_position_embeddings");
  merged.update(user.raw());
  apply_scaling(config, {merged, "--rope-scaling"}, theta, true, rotary);
  // Llama 3.1 reaches further than its factor times its original length.
  const double in_proportion = std::min<double>(trained * factor / before, kMaxPositions);
  rotary.max_positions = std::max(rotary.max_positions, static_cast<int64_t>(in_proportion));
}

}  // namespace

Rotary read_rotary(const JsonField& config, const RotaryBasis& basis,
                   const std::optional<JsonField>& scaling) {
  double turned_share = basis.turned_share.value_or(1);
  double theta = basis.default_theta;
  std::optional<JsonField> own;
  // A later place overrides an earlier one.
  const auto read_common = [&](const JsonField& place) {
    theta = place.number_or("rope_theta", theta, 2, 1e30);
    turned_share = place.number_or("partial_rotary_factor", turned_share, 0, 1);
    if (turned_share != 1 && !basis.turned_share)
      place.at("partial_rotary_factor").reject("is not supported: this family turns whole heads");
  };
  const auto read_place = [&](const JsonField& place) {
    read_common(place);
    if (const auto nested = place.find("full_attention"))
      nested->reject("is not supported: move its settings up, so that they hold for every layer");
  };
  read_common(config);
  for (const auto& place : {config.find("rope_parameters"), config.find("rope_scaling")}) {
    if (!place) continue;
    read_place(*place);
    if (!place->keys().empty()) own = place;
  }
  if (scaling) read_place(*scaling);

  Rotary rotary;
  rotary.max_positions = basis.trained_positions;
  const auto num_turned = static_cast<int>(basis.head_dim * turned_share);
  if (num_turned == 0 || num_turned % 2 != 0)
    config.reject("has a 'partial_rotary_factor' that does not turn an even number of channels");
  for (int i = 0; i < num_turned; i += 2) {
    rotary.frequencies.push_back(std::pow(theta, -static_cast<double>(i) / num_turned));
  }
  if (own && scaling) {
    extend_scaling(config, *own, *scaling, theta, rotary);
  } else if (scaling) {
    apply_scaling(config, *scaling, theta, true, rotary);
  } else if (own) {
    apply_scaling(config, *own, theta, false, rotary);
  }
  return rotary;
}

}  // namespace sfi
