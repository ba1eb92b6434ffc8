// How each kind of flag is read and checked.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>

#include "common/error.h"
#include "common/sizes.h"

namespace sfi {

// A range check. Unlike CLI::Range, it refuses NaN, and its message gives the allowed range.
inline CLI::Validator within(double min, double max) {
  const auto check = [=](const std::string& text) -> std::string {
    double value = 0;
    if (CLI::detail::lexical_cast(text, value) && value >= min && value <= max) return {};
    return fmt::format("must be a number from {} to {}, not '{}'", min, max, text);
  };
  return {check, ""};
}

template <typename T>
CLI::Option* add_number(CLI::App& app, const std::string& name, T& value, const std::string& help,
                        double min, double max) {
  return app.add_option(name, value, help)->check(within(min, max));
}

template <typename T>
void add_size(CLI::App& app, const std::string& name, T& bytes, const std::string& help) {
  const auto read = [&bytes, name](const std::string& text) {
    try {
      bytes = parse_bytes(text);
    } catch (const InputError& error) {
      refuse("{}: {}", name, error.what());
    }
  };
  CLI::Option* option = app.add_option_function<std::string>(name, read, help)->type_name("SIZE");
  if constexpr (std::is_integral_v<T>) option->default_str(format_bytes(bytes));
}

// A flag that takes one value, and may be given several times.
inline CLI::Option* add_repeatable(CLI::App& app, const std::string& name,
                                   std::vector<std::string>& values, const std::string& help) {
  return app.add_option(name, values, help)->allow_extra_args(false)->default_str("");
}

inline std::string flag_of(std::string field) {
  std::ranges::replace(field, '_', '-');
  return "--" + field;
}

// A numeric flag named after `field`. It is added to `fields` only if the user gives it.
inline void add_field(CLI::App& app, const std::string& field,
                      std::map<std::string, double>& fields, const std::string& help, double min,
                      double max) {
  app.add_option_function<double>(
         flag_of(field), [&fields, field](double value) { fields[field] = value; }, help)
      ->check(within(min, max));
}

// A flag that names one of `types`, or a comma-separated list of them if `chosen` is a vector.
template <typename Chosen, typename Types>
void add_type(CLI::App& app, const std::string& name, Chosen& chosen, const Types& types,
              const std::string& help) {
  std::vector<std::string> names;
  names.reserve(types.size());
  for (const auto type : types) names.emplace_back(name_of(type));
  const auto type_named = [=](const std::string& text) {
    return types.at(std::ranges::find(names, text) - names.begin());
  };
  CLI::Option* option = nullptr;
  if constexpr (std::is_enum_v<Chosen>) {
    option = app.add_option_function<std::string>(
        name, [=, &chosen](const std::string& text) { chosen = type_named(text); }, help);
  } else {
    const auto read = [=, &chosen](const std::vector<std::string>& texts) {
      chosen.clear();
      std::ranges::transform(texts, std::back_inserter(chosen), type_named);
    };
    option = app.add_option_function<std::vector<std::string>>(name, read, help)->delimiter(',');
  }
  option->check(CLI::IsMember(names))->default_str(names[0]);
}

}  // namespace sfi
