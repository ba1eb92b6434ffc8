// The grammar is put together as one of xgrammar's structural tags, which are JSON.
#include "text/grammar/compile.h"

#include <xgrammar/xgrammar.h>

#include "common/error.h"
#include "common/utf8.h"
#include "text/grammar/patterns.h"
#include "text/grammar/schema.h"

namespace sfi {
namespace {

using Part = Json;
using Parts = std::vector<Part>;

Part literal(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Part in_turn(const Parts& parts) { return {{"type", "sequence"}, {"elements", parts}}; }
Part any_of(const Parts& parts) { return {{"type", "or"}, {"elements", parts}}; }
Part maybe(const Part& part) { return {{"type", "optional"}, {"content", part}}; }
Part of_ebnf(const std::string& text) { return {{"type", "grammar"}, {"grammar", text}}; }
// xgrammar's other way to read a regular expression takes the class [àb] for [\xe0b].
Part of_regex(const std::string& text) {
  return of_ebnf(fmt::format("root ::= Regex({})", dump_json(with_escapes(text))));
}
Part text_without(std::string_view tag) {
  return {{"type", "any_text"}, {"excludes", Json::array({tag})}};
}

Part one_or_more(const Part& part, std::string_view separator) {
  return in_turn({part, {{"type", "star"}, {"content", in_turn({literal(separator), part})}}});
}

Part any_literal(const auto& texts) {
  Parts parts;
  for (const auto& text : texts) parts.push_back(literal(text.template get<std::string>()));
  return any_of(parts);
}

// xgrammar warns of what it skips, so a warning is a refusal.
Part checked(const std::string& subject, const std::string& field, const auto& make) try {
  take_grammar_warning();
  Part part = make();
  if (const std::string warning = take_grammar_warning(); !warning.empty())
    refuse("a part would not be enforced, so leave it out ({})", warning);
  return part;
} catch (const std::bad_alloc&) {
  throw;
} catch (const std::exception& error) {
  constexpr size_t kMostBytes = 400;
  throw InputError(fmt::format("{} cannot be used: {}", subject,
                               std::string_view(error.what()).substr(0, kMostBytes)),
                   field);
}

Part content_part(const ContentRule& rule) {
  switch (rule.kind) {
    case ContentRule::Kind::schema:
      return of_ebnf(EnforcedSchema(OrderedJson::parse(rule.text)).ebnf());
    case ContentRule::Kind::regex:
      return of_regex(rule.text);
    case ContentRule::Kind::choices:
      return any_literal(Json::parse(rule.text));
    case ContentRule::Kind::ebnf:
      return of_ebnf(rule.text);
    case ContentRule::Kind::lark:
      break;
  }
  return {{"type", "grammar"}, {"grammar", rule.text}, {"syntax", "lark"}};
}

// Arguments are always an object.
EnforcedSchema arguments_schema(const std::string& text) {
  OrderedJson root = OrderedJson::parse(text);
  if (!root.contains("type") && !root.contains("$ref")) root["type"] = "object";
  EnforcedSchema schema(std::move(root));
  if (schema.at(schema.resolve(EnforcedSchema::Pointer())).value("type", OrderedJson()) != "object")
    refuse("its 'type' must be object");
  return schema;
}

Part xml_arguments(const EnforcedSchema& schema, const ValueKinds& kinds) {
  const EnforcedSchema::Pointer root = schema.resolve(EnforcedSchema::Pointer());
  const OrderedJson& object = schema.at(root);
  for (const char* keyword :
       {"anyOf", "oneOf", "allOf", "enum", "const", "minProperties", "maxProperties"}) {
    if (object.contains(keyword))
      refuse("'{}' would not be enforced at the top of a call in XML: leave it out", keyword);
  }
  const OrderedJson required = object.value("required", OrderedJson::array());
  const OrderedJson properties = object.value("properties", OrderedJson::object());
  if (properties.empty() && object.value("additionalProperties", OrderedJson()).is_object())
    refuse("a call in XML has only the parameters that 'properties' lists: list them");
  Parts parts{literal("")};
  for (const auto& [name, given] : properties.items()) {
    if (name.find_first_of(">\n") != std::string::npos)
      refuse("XML cannot name the parameter '{}': rename it", excerpt(name));
    const EnforcedSchema::Pointer place = schema.resolve(root / "properties" / name);
    Part value = text_without(kValueClosing);
    if (!kinds.contains(name) || kinds.at(name) == ValueKind::json) {
      value = of_ebnf(schema.ebnf(place));
    } else if (schema.at(place).contains("enum")) {
      value = any_literal(schema.at(place).at("enum"));
    }
    const Part whole = in_turn({literal(fmt::format("{}{}>\n", kValueOpening, name)), value,
                                literal(fmt::format("\n{}\n", kValueClosing))});
    const bool is_required = std::find(required.begin(), required.end(), name) != required.end();
    parts.push_back(is_required ? whole : maybe(whole));
  }
  return in_turn(parts);
}

Part addressed_call(const std::string& name, const Part& arguments) {
  const Part channel =
      in_turn({literal(kChannelTag), any_of({literal("commentary"), literal("analysis")})});
  const Part recipient = literal(" to=functions." + name);
  const Part type = in_turn({maybe(literal(" ")), literal(fmt::format("{}json", kTypeTag))});
  return in_turn({any_of({in_turn({channel, recipient}), in_turn({recipient, channel})}),
                  maybe(any_of({type, literal(" json")})), literal(kBodyOpening), arguments});
}

// One call of one tool, without the tags around it.
Part call_part(const OutputFormat& format, const std::string& name) {
  const auto given = format.tool_schemas.find(name);
  const bool is_free = given == format.tool_schemas.end();
  if (format.tools == ToolFormat::xml) {
    const auto kinds = format.value_kinds.find(name);
    return in_turn(
        {literal(fmt::format("{}{}>\n", kFunctionOpening, name)),
         is_free ? text_without(kFunctionClosing)
                 : xml_arguments(arguments_schema(given->second),
                                 kinds == format.value_kinds.end() ? ValueKinds() : kinds->second),
         literal(kFunctionClosing)});
  }
  const Part arguments = of_ebnf(arguments_schema(is_free ? "{}" : given->second).ebnf());
  if (format.tools == ToolFormat::named)
    return in_turn({literal(name + std::string(kArgumentsOpening)), arguments});
  if (format.tools == ToolFormat::addressed) return addressed_call(name, arguments);
  const char* key = format.tools == ToolFormat::bare ? "parameters" : "arguments";
  return in_turn({literal(fmt::format(R"({{"name": {}, "{}": )", dump_json(name), key)), arguments,
                  literal("}")});
}

// What follows a call's opening tag. For bare and addressed calls, it is the whole message.
Part after_opening(const OutputFormat& format) {
  Parts calls;
  for (const std::string& name : format.tool_names) {
    calls.push_back(checked(fmt::format("the schema of the tool '{}'", excerpt(name)), "tools",
                            [&] { return call_part(format, name); }));
  }
  const Part call = any_of(calls);
  if (format.tools == ToolFormat::named || format.tools == ToolFormat::addressed)
    return any_of(calls);
  if (format.tools == ToolFormat::bare) return one_or_more(call, "; ");
  if (format.tools == ToolFormat::listed)
    return in_turn({literal("["), one_or_more(call, ", "), literal("]")});
  return in_turn({literal("\n"), call, literal(fmt::format("\n{}", kCallClosing))});
}

Part only_calls(const OutputFormat& format) {
  if (format.tools == ToolFormat::bare) return after_opening(format);
  const Part tagged = in_turn({literal(kCallOpening), after_opening(format)});
  if (format.tools == ToolFormat::listed) return in_turn({tagged});
  return one_or_more(tagged, format.tools == ToolFormat::named ? "" : "\n");
}

Part text_or_calls(const OutputFormat& format) {
  if (format.tools == ToolFormat::bare)
    return any_of({after_opening(format), of_regex(R"(([^{ \t\r\n][\s\S]*)?)")});
  return {{"type", "dispatch"},
          {"rules", Json::array({Json::array({kCallOpening, after_opening(format)})})},
          {"loop", true}};
}

Part checked_content(const ContentRule& rule) {
  return checked(fmt::format("'{}'", rule.field), rule.field, [&] { return content_part(rule); });
}

Part after_reasoning(const OutputFormat& format) {
  if (format.must_call) return only_calls(format);
  if (!format.content) return text_or_calls(format);
  const Part content = checked_content(*format.content);
  return format.tools == ToolFormat::none ? content : any_of({content, only_calls(format)});
}

// Reasoning, a remark to the user, and then the answer or one call.
Part in_channels(const OutputFormat& format) {
  const auto maybe_message = [](std::string_view channel) {
    return maybe(in_turn({literal(fmt::format("{}{}{}", kChannelTag, channel, kBodyOpening)),
                          text_without(kBodyClosing),
                          literal(fmt::format("{}{}assistant", kBodyClosing, kHeaderOpening))}));
  };
  Parts parts{maybe_message("analysis")}, endings;
  // A model that may not call would write the call's arguments as its remark.
  if (!format.content && !format.must_call && !format.must_not_call)
    parts.push_back(maybe_message("commentary"));
  if (format.tools != ToolFormat::none) endings.push_back(after_opening(format));
  if (!format.must_call) {
    endings.push_back(
        in_turn({literal(fmt::format("{}final", kChannelTag)),
                 maybe(literal(fmt::format(" {}json", kTypeTag))), literal(kBodyOpening),
                 format.content ? checked_content(*format.content) : text_without(kBodyClosing)}));
  }
  parts.push_back(any_of(endings));
  return in_turn(parts);
}

Part whole_output(const OutputFormat& format) {
  if (format.reasoning == Reasoning::channels) return in_channels(format);
  if (format.reasoning == Reasoning::none) return after_reasoning(format);
  Part thought =
      in_turn({text_without(kThinkClosing), literal(kThinkClosing), of_regex(R"(\n{0,2})")});
  if (format.reasoning == Reasoning::may_open)
    thought = maybe(in_turn({literal(kThinkOpening), thought}));
  return in_turn({thought, after_reasoning(format)});
}

}  // namespace

std::string compile_grammar(const OutputFormat& format, const GrammarVocabulary& vocabulary) {
  const Json tag = {{"type", "structural_tag"}, {"format", whole_output(format)}};
  const std::string field = format.grammar_field();
  return checked(fmt::format("'{}'", field), field, [&] {
    return xgrammar::GrammarCompiler(vocabulary.info(), 1)
        .CompileStructuralTag(dump_json(tag))
        .SerializeJSON();
  });
}

}  // namespace sfi
