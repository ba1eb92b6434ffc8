#include <gumbo.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <span>

#include "common/utf8.h"
#include "documents/formats.h"
#include "documents/list_numbers.h"
#include "documents/text_writer.h"

namespace sfi {
namespace {

constexpr std::string_view kHtmlSpaces = " \t\n\f\r";

// Each name has a space on both sides.
constexpr std::string_view kUnseenTags =
    " script style template noembed noframes datalist rp annotation annotation-xml defs ";
constexpr std::string_view kParagraphTags =
    " p h1 h2 h3 h4 h5 h6 title pre table blockquote hr figure section article header footer nav"
    " aside main dl form address ";
constexpr std::string_view kLineTags =
    " div br li ul ol dt dd caption figcaption summary details option legend fieldset center"
    " textarea text ";

// What stands before each child of an element that is only laid out, and after the last.
struct FormulaForm {
  std::string_view tag;
  std::array<const char*, 3> before;
  const char* after;
};

constexpr auto kFormulaForms = std::to_array<FormulaForm>({{"msup", {"", "^(", ""}, ")"},
                                                           {"msub", {"", "_(", ""}, ")"},
                                                           {"msubsup", {"", "_(", ")^("}, ")"},
                                                           {"munder", {"", "_(", ""}, ")"},
                                                           {"munderover", {"", "_(", ")^("}, ")"},
                                                           {"mfrac", {"(", ")/(", ""}, ")"},
                                                           {"msqrt", {"sqrt(", "", ""}, ")"},
                                                           {"mroot", {"(", ")^(1/(", ""}, "))"},
                                                           {"mtr", {"[", ", ", ", "}, "]"}});

class HtmlTree {
 public:
  // `text` must outlive the tree.
  explicit HtmlTree(std::string_view text) {
    options_.max_errors = 0;  // each would copy the stack of open elements
    output_ = ::gumbo_parse_with_options(&options_, text.empty() ? "" : text.data(), text.size());
  }
  HtmlTree(const HtmlTree&) = delete;
  HtmlTree& operator=(const HtmlTree&) = delete;
  ~HtmlTree() { ::gumbo_destroy_output(&options_, output_); }

  const GumboNode& root() const { return *output_->root; }

 private:
  GumboOptions options_ = kGumboDefaultOptions;
  GumboOutput* output_;
};

std::string_view tag_of(const GumboNode& node) {
  if (node.type != GUMBO_NODE_ELEMENT) return "";
  if (node.v.element.tag != GUMBO_TAG_UNKNOWN)
    return ::gumbo_normalized_tagname(node.v.element.tag);
  GumboStringPiece written = node.v.element.original_tag;
  if (written.length == 0) return "";
  ::gumbo_tag_from_original_text(&written);
  return {written.data, written.length};
}

bool has_tag_among(const GumboNode& node, std::string_view tags) {
  return is_among(tag_of(node), tags);
}

std::span<const GumboNode* const> children_of(const GumboNode& node) {
  if (node.type != GUMBO_NODE_ELEMENT) return {};
  const GumboVector& children = node.v.element.children;
  return {reinterpret_cast<const GumboNode* const*>(children.data), children.length};
}

std::optional<std::string> attribute_of(const GumboNode& element, const char* name) {
  const GumboAttribute* found = ::gumbo_get_attribute(&element.v.element.attributes, name);
  return found == nullptr ? std::nullopt : std::optional<std::string>(found->value);
}

int64_t number_in(const GumboNode& element, const char* name, int64_t fallback) {
  const std::optional<std::string> text = attribute_of(element, name);
  return text ? std::clamp<int64_t>(std::strtoll(text->c_str(), nullptr, 10), INT32_MIN, INT32_MAX)
              : fallback;
}

// Only the element's own style counts. Style sheets are not applied.
bool has_style(const GumboNode& element, std::string_view words) {
  std::string style = ascii_lower(attribute_of(element, "style").value_or(""));
  std::erase_if(style, [](char c) { return kHtmlSpaces.find(c) != std::string_view::npos; });
  return style.find(words) != std::string::npos;
}

// XHTML may write <script/>, which an HTML parser takes as holding the rest of the page.
std::string with_end_tags(std::string_view text) {
  std::string ended;
  for (size_t end = text.find("/>"); end != std::string_view::npos; end = text.find("/>")) {
    const std::string_view before = text.substr(0, end);
    const size_t start = before.rfind('<') + 1;  // or 0
    const std::string_view tag = before.substr(start);
    const std::string name = ascii_lower(tag.substr(0, tag.find_first_of(kHtmlSpaces)));
    // A script may hold such a tag in a string.
    const bool is_quoted = start > 1 && (before[start - 2] == '"' || before[start - 2] == '\'');
    ended.append(before).append("/>");
    if (!is_quoted && tag.find('>') == std::string_view::npos &&
        is_among(name, " script style title textarea iframe "))
      ended += "</" + name + ">";
    text.remove_prefix(end + 2);
  }
  return ended.append(text);
}

// From <meta charset>, or from the older form with a Content-Type.
std::optional<std::string> declared_charset(const GumboNode& node) {
  constexpr std::string_view kLabel = "charset=";
  if (tag_of(node) == "meta") {
    if (std::optional<std::string> charset = attribute_of(node, "charset")) return charset;
    const std::string content = ascii_lower(attribute_of(node, "content").value_or(""));
    if (const size_t at = content.find(kLabel);
        at != std::string::npos && attribute_of(node, "http-equiv"))
      return content.substr(at + kLabel.size());
  }
  for (const GumboNode* child : children_of(node)) {
    if (std::optional<std::string> charset = declared_charset(*child)) return charset;
  }
  return std::nullopt;
}

// Browsers take these labels for wider encodings, and pages count on that.
std::string as_browsers_read(const std::string& label) {
  const std::string lower = ascii_lower(label);
  if (lower == "iso-8859-1" || lower == "us-ascii") return "windows-1252";
  if (lower == "shift_jis") return "cp932";
  if (lower == "euc-kr" || lower == "ks_c_5601-1987") return "cp949";
  if (lower.starts_with("utf-16")) return "UTF-8";  // since the label itself was read as ASCII
  return lower == "gb2312" ? "gb18030" : label;
}

class HtmlReader {
 public:
  std::string read(const GumboNode& root) {
    add_node(root);
    return out_.take();
  }

 private:
  void add_text(std::string_view text) {
    if (keeps_spaces_) {
      out_.add(text);
      return;
    }
    while (!text.empty()) {
      const size_t end = std::min(text.find_first_of(kHtmlSpaces), text.size());
      if (end == 0) out_.add_space();
      out_.add(text.substr(0, end));
      text.remove_prefix(std::max<size_t>(end, 1));
    }
  }

  void add_children(const GumboNode& node) {
    for (const GumboNode* child : children_of(node)) add_node(*child);
  }

  void add_list(const GumboNode& list) {
    constexpr std::string_view kTypes = "1aAiI";  // in the order of NumberStyle
    const size_t type = kTypes.find(attribute_of(list, "type").value_or("1"));
    const auto style = static_cast<NumberStyle>(type < kTypes.size() ? type : 0);
    const auto is_item = [](const GumboNode* node) { return tag_of(*node) == "li"; };
    const int64_t step = attribute_of(list, "reversed") ? -1 : 1;
    int64_t number =
        number_in(list, "start", step < 0 ? std::ranges::count_if(children_of(list), is_item) : 1);
    const std::string indent(2 * list_depth_++, ' ');
    for (const GumboNode* child : children_of(list)) {
      if (is_item(child)) {
        number = number_in(*child, "value", number);
        out_.add_label(indent +
                       (tag_of(list) == "ol" ? list_number(number, style, false) + "." : "-"));
        number += step;
      }
      add_node(*child);
    }
    --list_depth_;
  }

  // `rows_left` counts, for each column, the rows that a cell from above still covers.
  void add_row(const GumboNode& row, std::vector<int64_t>& rows_left) {
    constexpr int64_t kWidestCell = 1000;  // as in the standard
    std::vector<std::string> cells;
    for (const GumboNode* cell : children_of(row)) {
      if (!has_tag_among(*cell, " td th ")) continue;
      while (cells.size() < rows_left.size() && rows_left[cells.size()] > 0) cells.emplace_back();
      const size_t first = cells.size();
      cells.push_back(HtmlReader().read(*cell));
      cells.resize(first + std::clamp<int64_t>(number_in(*cell, "colspan", 1), 1, kWidestCell));
      rows_left.resize(std::max(rows_left.size(), cells.size()));
      std::ranges::fill(std::span(rows_left).subspan(first, cells.size() - first),
                        number_in(*cell, "rowspan", 1));
    }
    for (int64_t& count : rows_left) --count;
    out_.add_row(std::move(cells));
  }

  void add_rows(const GumboNode& section) {
    std::vector<int64_t> rows_left;
    for (const GumboNode* row : children_of(section)) add_row(*row, rows_left);
  }

  void add_input(const GumboNode& input) {
    const std::string type = ascii_lower(attribute_of(input, "type").value_or(""));
    if (type == "checkbox" || type == "radio") {
      out_.add(attribute_of(input, "checked") ? "[x]" : "[ ]");
    } else if (type != "hidden" && type != "password") {
      add_text(attribute_of(input, "value").value_or(""));
    }
  }

  void add_formula(const GumboNode& node, const FormulaForm& form) {
    size_t index = 0;
    for (const GumboNode* child : children_of(node)) {
      if (child->type == GUMBO_NODE_WHITESPACE) continue;
      out_.add(form.before.at(std::min(index++, form.before.size() - 1)));
      add_node(*child);
    }
    if (index > 0) out_.add(form.after);
  }

  // It may be a tab or a folded section, which a script shows. So it is marked, and not left out.
  void add_hidden(const GumboNode& node) {
    HtmlReader inner;
    inner.add_element(node);
    if (const std::string text = inner.out_.take(); !text.empty())
      out_.add("[hidden: " + text + "]");
  }

  void add_element(const GumboNode& node) {
    const std::string_view tag = tag_of(node);
    if (has_tag_among(node, " h1 h2 h3 h4 h5 h6 ")) out_.add_label(std::string(tag[1] - '0', '#'));
    if (tag == "sup" || has_style(node, "vertical-align:super")) out_.add("^");
    if (tag == "rt") out_.add("(");
    if (tag == "option" && attribute_of(node, "selected")) out_.add("[x] ");
    const bool is_struck = tag == "s" || tag == "strike" || has_style(node, "line-through");
    const bool kept_spaces = keeps_spaces_;
    keeps_spaces_ |= tag == "pre" || tag == "textarea";
    if (is_struck) out_.add("~~");
    if (tag == "ol" || tag == "ul") {
      add_list(node);
    } else if (has_tag_among(node, " tbody thead tfoot ")) {
      add_rows(node);
    } else if (tag == "input") {
      add_input(node);
    } else if (tag == "img") {
      // An empty description marks a picture as decoration.
      if (const auto description = attribute_of(node, "alt"); description != "")
        add_text(picture_mark(description.value_or("")));
    } else if (tag == "iframe" || tag == "frame") {
      out_.add("[another page, which is not included]");
    } else if (const auto* form = std::ranges::find(kFormulaForms, tag, &FormulaForm::tag);
               form != kFormulaForms.end()) {
      add_formula(node, *form);
    } else {
      add_children(node);
    }
    if (is_struck) out_.add("~~");
    if (tag == "rt") out_.add(")");
    keeps_spaces_ = kept_spaces;
  }

  // <del> is a tracked change, which counts as accepted.
  void add_node(const GumboNode& node) {
    if (node.type == GUMBO_NODE_TEXT || node.type == GUMBO_NODE_WHITESPACE ||
        node.type == GUMBO_NODE_CDATA)
      add_text(node.v.text.text);
    if (node.type != GUMBO_NODE_ELEMENT || has_tag_among(node, kUnseenTags) ||
        tag_of(node) == "del")
      return;
    const auto add_break = [&] {
      if (has_tag_among(node, kParagraphTags)) out_.end_paragraph();
      if (has_tag_among(node, kLineTags)) out_.end_line();
    };
    add_break();
    if (attribute_of(node, "hidden") || has_style(node, "display:none")) {
      add_hidden(node);
    } else {
      add_element(node);
    }
    if (has_tag_among(node, " li h1 h2 h3 h4 h5 h6 ")) out_.end_label();
    add_break();
  }

  TextWriter out_;
  size_t list_depth_ = 0;
  bool keeps_spaces_ = false;
};

}  // namespace

Document read_html(std::string_view bytes, const std::string& name, const Encoding& encoding) {
  constexpr size_t kHeadBytes = 64 * kKiB;
  Encoding used = encoding;
  if (const auto charset = declared_charset(HtmlTree(bytes.substr(0, kHeadBytes)).root());
      charset && !encoding.name)
    used.name = as_browsers_read(*charset);
  const DecodedText decoded = decode_text(bytes, name, used);
  const std::string page = with_end_tags(decoded.text);
  const HtmlTree tree(page);
  TextWriter out;
  bool has_text = false;
  for (const GumboNode* part : children_of(tree.root())) {
    const std::string text = HtmlReader().read(*part);
    has_text |= !text.empty() && tag_of(*part) != "head";
    out.add(text);
    out.end_paragraph();
  }
  if (!has_text) out.add("[this page has no text]");
  Document document{out.take(), "html", decoded.encoding};
  if (!has_text) {
    document.warnings.push_back(
        fmt::format("{} has no text. If a script writes it, print the page to PDF", name));
  }
  return document;
}

}  // namespace sfi
