#include "coordinator/api/content_rule.h"

#include <nlohmann/json.hpp>

namespace sfi {
namespace {

using RuleKind = ContentRule::Kind;
using KeyPath = std::vector<std::string>;

constexpr const char* kAnyObject = R"({"type": "object"})";

void check_rule_size(size_t bytes, const std::string& field) {
  constexpr size_t kMostBytes = kMiB;
  if (bytes <= kMostBytes) return;
  throw InputError(fmt::format("'{}' has more than the limit of {} to enforce: shorten it", field,
                               format_bytes(kMostBytes)),
                   field);
}

class RuleReader {
 public:
  RuleReader(const RequestBody& body, OutputFormat& output) : body_(body), output_(output) {}

  std::optional<JsonField> find(const KeyPath& path) const {
    std::optional<JsonField> field = body_.fields;
    for (const std::string& key : path)
      field = field && field->raw().is_object() ? field->find(key) : std::nullopt;
    return field;
  }

  // OpenAI's chats nest the schema one level deeper than the others do.
  void read_format(KeyPath path) {
    const std::optional<JsonField> format = find(path);
    if (!format || format->at("type").string() == "text") return;
    const JsonField type = format->at("type");
    if (type.string() == "json_object" && !format->find("schema")) {
      set(*format, RuleKind::schema, kAnyObject);
      return;
    }
    if (type.string() != "json_schema" && type.string() != "json_object")
      type.reject_as_not("text, json_object or json_schema");
    const std::optional<JsonField> nested = format->find("json_schema");
    if (nested) path.emplace_back("json_schema");
    path.emplace_back("schema");
    read_schema(nested.value_or(*format).at("schema"), path);
  }

  // `name` is vLLM's.
  void read_named(std::string_view name, const KeyPath& path) {
    const std::optional<JsonField> field = find(path);
    if (!field) return;
    if (name == "json") {
      read_schema(*field, path);
    } else if (name == "json_object") {
      if (field->boolean()) set(*field, RuleKind::schema, kAnyObject);
    } else if (name == "regex") {
      set(*field, RuleKind::regex, field->string());
    } else if (name == "grammar") {
      const bool is_ebnf = field->string().find("::=") != std::string::npos;
      set(*field, is_ebnf ? RuleKind::ebnf : RuleKind::lark, field->string());
    } else if (name == "choice") {
      if (field->size() == 0) field->reject("is empty: give at least one choice");
      for (size_t i = 0; i < field->size(); ++i) field->element(i).string();
      set(*field, RuleKind::choices, dump_json(field->raw()));
    } else if (field->raw() != false) {
      field->reject("is not supported: use json, json_object, regex, choice or grammar");
    }
  }

 private:
  // The output's keys come in the schema's order.
  void read_schema(const JsonField& field, const KeyPath& path) {
    if (field.is_string()) {
      check_rule_size(field.string().size(), field.path());
      parse_json(field.string(), fmt::format("'{}'", field.path()));
      set(field, RuleKind::schema, field.string());
      return;
    }
    if (!field.raw().is_object()) field.reject_as_not("a JSON Schema");
    check_rule_size(dump_json(field.raw()).size(), field.path());
    jinja::Value schema = body_.in_order.get();
    for (const std::string& key : path) schema = schema.member(key);
    set(field, RuleKind::schema, schema.to_json());
  }

  void set(const JsonField& field, RuleKind kind, std::string text) {
    if (output_.content)
      field.reject(fmt::format("cannot be given with '{}': keep one", output_.content->field));
    output_.content = {kind, std::move(text), field.path()};
  }

  const RequestBody& body_;
  OutputFormat& output_;
};

void check_grammar_size(const OutputFormat& output) {
  if (!output.has_grammar()) return;
  size_t bytes = output.content ? output.content->text.size() : 0;
  for (const auto& [name, schema] : output.tool_schemas) bytes += schema.size();
  for (const std::string& name : output.tool_names) bytes += name.size();
  check_rule_size(bytes, output.grammar_field());
}

}  // namespace

void read_content_rule(const RequestBody& body, OutputFormat& output) {
  RuleReader reader(body, output);
  for (const KeyPath& path : std::initializer_list<KeyPath>{
           {"response_format"}, {"text", "format"}, {"output_config", "format"}, {"output_format"}})
    reader.read_format(path);
  for (const std::string name : {"json", "regex", "choice", "grammar"})
    reader.read_named(name, {"guided_" + name});
  if (const auto outputs = body.fields.find("structured_outputs")) {
    for (const std::string& name : outputs->keys())
      reader.read_named(name, {"structured_outputs", name});
  }
  check_grammar_size(output);
}

}  // namespace sfi
