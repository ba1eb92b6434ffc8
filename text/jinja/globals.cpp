// The functions that every template sees, but for `namespace`, which the evaluator provides.
#include <array>
#include <chrono>
#include <ctime>

#include "common/error.h"
#include "common/utf8.h"
#include "text/jinja/access.h"
#include "text/jinja/builtin.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace sfi::jinja {
namespace {

constexpr size_t kMaxMessageBytes = 4096;

Value range(const Call& call) {
  const std::vector<Value>& given = call.arguments().positional;
  if (given.empty()) refuse("'range' needs an argument");
  const Value start = given.size() > 1 ? given[0] : Value::integer(0);
  const Value& stop = given[given.size() > 1 ? 1 : 0];
  const int64_t step = call.integer_or("step", 1);
  if (step == 0) refuse("the step of a range cannot be zero");
  const int64_t span = calculate(Operator::subtract, stop, start, call.budget()).as_integer();
  if (span == INT64_MIN) refuse("an integer passed the size limit of 64 bits");
  const bool is_empty = step > 0 ? span <= 0 : span >= 0;
  const int64_t size = is_empty ? 0 : (span - (step > 0 ? 1 : -1)) / step + 1;
  call.budget().allocate(2, sizeof(Value));
  return Value(List::range(start.as_integer(), step, size));
}

Value dict(const Call& call) {
  const auto& [positional, named] = call.arguments();
  if (positional.size() > 1) refuse("'dict' takes at most one positional argument");
  Dict::Entries entries;
  if (!positional.empty() && positional[0].is<Dict>()) {
    entries = positional[0].get<Dict>()->entries();
  } else if (!positional.empty()) {
    for (const Value& element : collect(positional[0], call.budget())) {
      const std::vector<Value> pair = collect(element, call.budget());
      if (pair.size() != 2) refuse("'dict' needs pairs");
      entries.emplace_back(pair[0], pair[1]);
    }
  }
  entries.insert(entries.end(), named.begin(), named.end());
  return make_dict(std::move(entries), call.budget());
}

Value joiner(const Call& call) {
  const auto body = [separator = call.text_or("sep", ", "),
                     used = false](const Arguments&) mutable {
    return Value(std::exchange(used, true) ? separator : Text());
  };
  return make_function(body, call.budget());
}

class Cycler final : public Object, public std::enable_shared_from_this<Cycler> {
 public:
  Cycler(List elements, Budget& budget)
      : Object(depth_around(elements.depth())), elements_(std::move(elements)), budget_(budget) {}

  std::string_view type_name() const override { return "Cycler"; }

  Value attribute(std::string_view name) override {
    if (name == "current") return elements_[place_];
    if (name != "next" && name != "reset") return {};
    const auto body = [self = shared_from_this(), resets = name == "reset"](const Arguments&) {
      const size_t next = resets ? 0 : (self->place_ + 1) % self->elements_.size();
      const size_t place = std::exchange(self->place_, next);
      return resets ? Value::none() : self->elements_[place];
    };
    return make_function(body, budget_, depth());
  }

 private:
  List elements_;
  Budget& budget_;
  size_t place_ = 0;
};

Value cycler(const Call& call) {
  if (call.arguments().positional.empty()) refuse("'cycler' needs an argument");
  const Value elements = make_list(call.arguments().positional, call.budget());
  return Value(std::make_shared<Cycler>(*elements.get<List>(), call.budget()));
}

Value raise_exception(const Call& call) {
  const Text message = to_text(call.at("message"), call.budget());
  throw InputError(repair_utf8(message.view().substr(0, kMaxMessageBytes)), "messages");
}

// As Python's, on a local time that knows no zone.
Value strftime_now(const Call& call) {
  const Text& pattern = call.at("format").as_text();
  call.budget().step(32 + pattern.size());
  const auto now = std::chrono::system_clock::now();
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  std::tm local{};
  ::localtime_r(&seconds, &local);
  TextBuilder out(call.budget());
  out.quote_all_if(pattern.has_quoted());
  for (std::string_view rest = pattern.view();;) {
    const size_t begin = rest.find('%');
    const size_t end =
        begin == std::string_view::npos ? begin : rest.find_first_not_of("-_0^#", begin + 1);
    out.append(rest.substr(0, end == std::string_view::npos ? end : begin));
    if (end == std::string_view::npos) return Value(out.finish());
    if (rest[end] == 'f') {
      const int64_t micros = now.time_since_epoch() / std::chrono::microseconds(1);
      out.append(fmt::format("{:06}", micros % 1'000'000));
    } else if (rest[end] != 'z' && rest[end] != 'Z') {
      std::array<char, 128> field{};
      const std::string directive(rest.substr(begin, end + 1 - begin));
      out.append(std::string_view(
          field.data(), std::strftime(field.data(), field.size(), directive.c_str(), &local)));
    }
    rest.remove_prefix(end + 1);
  }
}

constexpr Builtin kGlobals[] = {
    {"cycler", "*", cycler},
    {"dict", "*", dict},
    {"joiner", "sep", joiner},
    {"raise_exception", "message", raise_exception},
    {"range", "start stop step", range},
    {"strftime_now", "format", strftime_now},
};

}  // namespace

std::span<const Builtin> globals() { return kGlobals; }

}  // namespace sfi::jinja
