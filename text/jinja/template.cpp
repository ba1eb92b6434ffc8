#include "text/jinja/template.h"

#include "common/error.h"
#include "common/utf8.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/names.h"
#include "text/jinja/parser.h"

namespace sfi::jinja {
namespace {

// Room to scan every string 32 times and to copy it 16 times.
constexpr Limits kPerByte = {.max_steps = 2, .max_bytes = 16};
constexpr Limits kPerValue = {.max_steps = 200, .max_bytes = kKiB};

void allow(const Limits& each, int64_t count, Limits& limits) {
  limits.max_steps += count * each.max_steps;
  limits.max_bytes += count * each.max_bytes;
}

void allow_for(const Value& value, Limits& limits) {
  allow(kPerValue, 1, limits);
  if (const Text* text = value.get<Text>()) {
    allow(kPerByte, std::ssize(*text), limits);
  } else if (const List* list = value.get<List>()) {
    for (const Value& element : *list) allow_for(element, limits);
  } else if (const Dict* dict = value.get<Dict>()) {
    for (const auto& [key, member] : dict->entries()) {
      if (key.is<Text>()) allow(kPerByte, std::ssize(key.as_text()), limits);
      allow_for(member, limits);
    }
  }
}

}  // namespace

Template::Template(std::string_view source) {
  if (std::ssize(source) > kMaxSourceBytes) {
    refuse("it is over the size limit of {}", format_bytes(kMaxSourceBytes));
  }
  if (!is_utf8(source)) refuse("it is not valid UTF-8");
  program_ = std::make_shared<const Block>(parse(source));
  check_names(*program_);
}

QuotedText Template::render(Value::Items variables, const Limits& base) const {
  const Value all = Value::dict(std::move(variables));
  Limits limits = base;
  allow_for(all, limits);
  Evaluator evaluator(*all.get<Dict>(), limits);
  try {
    return evaluator.render(*program_);
  } catch (const InputError& error) {
    if (!error.field().empty()) throw;  // from raise_exception, in the template's own words
    throw InputError(
        fmt::format("the chat template failed at line {}: {}", evaluator.line(), error.what()),
        "messages");
  }
}

}  // namespace sfi::jinja
