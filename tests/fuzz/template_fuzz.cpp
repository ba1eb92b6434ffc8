// The input is a template, and then its variables as a JSON object.
#include "common/utf8.h"
#include "tests/fuzz/target.h"
#include "text/jinja/template.h"

namespace sfi {

void fuzz(std::string_view input) {
  const jinja::Template parsed(take_part(input));
  const jinja::Value variables = jinja::Value::from_json(input.empty() ? "{}" : input);
  // Small limits, so that a run is quick and work that no limit counts stands out as a time-out.
  const QuotedText result =
      parsed.render(variables.items(), {.max_steps = 20'000, .max_bytes = kMiB});
  expect(is_utf8(result.text), "a template renders valid UTF-8");
  size_t previous_end = 0;
  for (const auto& [begin, end] : result.quoted) {
    expect(previous_end <= begin && begin < end, "quoted ranges are sorted and disjoint");
    previous_end = end;
  }
  expect(previous_end <= result.text.size(), "quoted ranges lie within the text");
}

}  // namespace sfi
