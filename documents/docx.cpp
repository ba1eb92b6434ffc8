#include <algorithm>
#include <cstdlib>

#include "common/utf8.h"
#include "documents/formats.h"
#include "documents/text_writer.h"
#include "documents/word_formula.h"
#include "documents/word_numbering.h"

namespace sfi {
namespace {

bool is_switched_on(pugi::xml_node properties, std::string_view name) {
  const std::string_view value = setting(properties, name).value();
  return !child_named(properties, name).empty() && value != "0" && value != "false" &&
         value != "off";
}

// Tracked changes count as accepted, so whatever is marked as deleted or moved away is left out.
bool is_removed(pugi::xml_node properties) {
  return !child_named(properties, "del").empty() || !child_named(properties, "moveFrom").empty();
}

pugi::xml_node descendant_named(pugi::xml_node root, std::string_view name) {
  return root.find_node([&](pugi::xml_node node) { return local_name(node.name()) == name; });
}

// The three kinds of note. The text has a mark for each, and they follow it in the marks' order.
struct NoteKind {
  const char* name;
  std::map<std::string, pugi::xml_node> by_id;
  int64_t count = 0;
};

class DocxReader {
 public:
  DocxReader(std::string_view bytes, const std::string& name) : name_(name), package_(bytes, name) {
    for (NoteKind& kind : note_kinds_) {
      for (const pugi::xml_node note : package_.part(std::string(kind.name) + "s").children())
        kind.by_id.emplace(attribute_named(note, "id").value(), note);
    }
  }

  Document read() {
    add_children(package_.body());
    if (!has_text_) {
      refuse("{} has no text{}", name_,
             num_pictures_ > 0 ? ", only pictures: if it is a scan, run OCR on it first"
                               : ": check that it is the right file");
    }
    // A note may refer to another, which then joins the list.
    for (size_t next = 0; next < notes_.size();) {
      const auto [mark, note] = notes_[next++];
      add_aside(mark, text_in(note));
    }
    for (const char* kind : {"header", "footer"}) {
      std::set<std::string> seen;
      for (const pugi::xml_node part : package_.parts(kind)) {
        if (const auto [text, is_new] = seen.insert(text_in(part)); is_new)
          add_aside(fmt::format("[{}]", kind), *text);
      }
    }
    Document document{out_.take(), "docx"};
    if (num_pictures_ > 0) {
      document.warnings.push_back(fmt::format(
          "{} has {} picture(s), chart(s) or embedded file(s), which the model cannot read", name_,
          num_pictures_));
    }
    return document;
  }

 private:
  std::string text_in(pugi::xml_node node) {
    TextWriter outer = std::exchange(out_, {});
    std::string outer_run_on = std::exchange(run_on_, {});
    add_children(node);
    run_on_ = std::move(outer_run_on);
    return std::exchange(out_, std::move(outer)).take();
  }

  void add_aside(const std::string& mark, std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
    if (text.empty()) return;
    out_.end_paragraph();
    out_.add_label(mark);
    out_.add(text);
  }

  void add_children(pugi::xml_node node) {
    for (const pugi::xml_node child : node.children()) add_node(child);
  }

  // A paragraph whose end was deleted runs on into the next one, and so has no number of its own.
  void add_paragraph(pugi::xml_node paragraph) {
    const pugi::xml_node properties = child_named(paragraph, "pPr");
    const bool has_end = !is_removed(child_named(properties, "rPr"));
    const pugi::xml_node outer = std::exchange(paragraph_properties_, properties);
    const std::string text = text_in(paragraph);
    paragraph_properties_ = outer;
    run_on_ += text;
    if (!has_end && local_name(paragraph.next_sibling().name()) == "p") return;
    const std::string label = has_end ? numbering_.next_label(properties) : "";
    out_.end_paragraph();
    out_.add((label.empty() ? "" : label + " ") + std::exchange(run_on_, {}));
    out_.end_paragraph();
  }

  // Content controls may wrap a row's cells.
  void collect_cells(pugi::xml_node parent, std::vector<std::string>& cells) {
    constexpr int kMostColumns = 63;  // Word's limit
    for (const pugi::xml_node node : parent.children()) {
      if (local_name(node.name()) != "tc") {
        collect_cells(node, cells);
        continue;
      }
      cells.push_back(text_in(node));
      const int span = setting(child_named(node, "tcPr"), "gridSpan").as_int(1);
      cells.resize(cells.size() - 1 + std::clamp(span, 1, kMostColumns));
    }
  }

  void add_row(pugi::xml_node row) {
    const pugi::xml_node properties = child_named(row, "trPr");
    if (is_removed(properties)) return;
    std::vector<std::string> cells(std::min(setting(properties, "gridBefore").as_uint(), 63U));
    collect_cells(row, cells);
    out_.add_row(std::move(cells));
  }

  // Without their marks, struck words would read as if they held, and 10 squared as 102.
  void add_run(pugi::xml_node run) {
    const WordStyles::Layers layers =
        styles_.of_run(child_named(run, "rPr"), paragraph_properties_);
    const auto layer_with = [&](std::string_view name) {
      const auto found = std::ranges::find_if(
          layers, [&](pugi::xml_node layer) { return !child_named(layer, name).empty(); });
      return found == layers.end() ? pugi::xml_node() : *found;
    };
    const auto is_on = [&](std::string_view name) {
      return is_switched_on(layer_with(name), name);
    };
    if (is_on("vanish")) return;
    const std::string text = text_in(run);
    if (text.empty()) return;
    const bool is_raised =
        std::string_view(setting(layer_with("vertAlign"), "vertAlign").value()) == "superscript" &&
        !child_named(run, "t").empty();
    const bool is_struck = is_on("strike") || is_on("dstrike");
    out_.add(fmt::format("{0}{1}{2}{0}", is_struck ? "~~" : "", is_raised ? "^" : "", text));
  }

  void add_drawing(pugi::xml_node drawing) {
    if (!descendant_named(drawing, "txbxContent").empty()) {
      out_.add("\n" + text_in(drawing) + "\n");
      return;
    }
    const auto holds = [&](const char* name) { return !descendant_named(drawing, name).empty(); };
    if (local_name(drawing.name()) != "altChunk" &&
        std::ranges::none_of(std::array{"blip", "imagedata", "chart", "relIds", "OLEObject"},
                             holds))
      return;  // a line or a plain shape
    ++num_pictures_;
    out_.add(picture_mark(attribute_named(descendant_named(drawing, "docPr"), "descr").value()));
  }

  void add_note_mark(NoteKind& kind, pugi::xml_node reference) {
    const auto note = kind.by_id.extract(attribute_named(reference, "id").value());
    if (note.empty()) return;
    const std::string label = fmt::format("{} {}", kind.name, ++kind.count);
    const std::string_view author = attribute_named(note.mapped(), "author").value();
    out_.add(fmt::format("[{}]", label));
    notes_.emplace_back(fmt::format("[{}{}{}]", label, author.empty() ? "" : " by ", author),
                        note.mapped());
  }

  // The fonts of symbols have private codes, so only a real character can be kept.
  void add_symbol(pugi::xml_node symbol) {
    constexpr char32_t kFirstSurrogate = 0xD800;
    const auto code = std::strtoul(attribute_named(symbol, "char").value(), nullptr, 16);
    std::string text;
    if (code >= ' ' && code < kFirstSurrogate) append_char(text, static_cast<char32_t>(code));
    out_.add(text.empty() ? "[symbol]" : text);
  }

  void add_chosen_entry(pugi::xml_node list) {
    int before = setting(list, "result").as_int(setting(list, "default").as_int());
    for (const pugi::xml_node entry : list.children()) {
      if (local_name(entry.name()) == "listEntry" && before-- == 0)
        out_.add(attribute_named(entry, "val").value());
    }
  }

  // Each child shows the same thing. Only the fallback has an emoji's character.
  void add_alternative(pugi::xml_node node) {
    const pugi::xml_node choice = child_named(node, "Choice");
    add_children(child_named(choice, "symEx").empty() ? choice : child_named(node, "Fallback"));
  }

  bool add_inline(pugi::xml_node node, std::string_view name) {
    if (name == "t") {
      out_.add(node.text().get());
      has_text_ |= std::string_view(node.text().get()).find_first_not_of(' ') != std::string::npos;
    } else if (name == "tab" || name == "ptab") {
      out_.add("\t");
    } else if (name == "br" || name == "cr") {
      out_.add("\n");
    } else if (name == "noBreakHyphen") {
      out_.add("-");
    } else if (name == "sym") {
      add_symbol(node);
    } else if (name == "checkBox") {
      const bool is_set = !child_named(node, "checked").empty();
      out_.add(is_switched_on(node, is_set ? "checked" : "default") ? "[x]" : "[ ]");
    } else if (name == "ddList") {
      add_chosen_entry(node);
    } else if (name == "ruby") {
      out_.add(text_in(child_named(node, "rubyBase")));
      out_.add("(" + text_in(child_named(node, "rt")) + ")");
    } else if (const auto formula =
                   formula_text(node, [this](pugi::xml_node part) { return text_in(part); })) {
      out_.add(*formula);
    } else {
      return false;
    }
    return true;
  }

  void add_node(pugi::xml_node node) {
    const std::string_view name = local_name(node.name());
    if (name == "del" || name == "moveFrom" || name.ends_with("Pr") || add_inline(node, name))
      return;
    for (NoteKind& kind : note_kinds_) {
      if (name.starts_with(kind.name) && name.ends_with("Reference")) add_note_mark(kind, node);
    }
    if (name == "p") {
      add_paragraph(node);
    } else if (name == "r") {
      add_run(node);
    } else if (name == "tr") {
      add_row(node);
    } else if (name == "AlternateContent") {
      add_alternative(node);
    } else if (name == "drawing" || name == "pict" || name == "object" || name == "altChunk") {
      add_drawing(node);
    } else {
      add_children(node);
      if (name == "tbl") out_.end_paragraph();
    }
  }

  const std::string& name_;
  WordPackage package_;
  WordStyles styles_{package_};
  WordNumbering numbering_{package_, styles_};
  std::array<NoteKind, 3> note_kinds_{{{"footnote"}, {"endnote"}, {"comment"}}};
  std::vector<std::pair<std::string, pugi::xml_node>> notes_;  // with their marks
  TextWriter out_;
  pugi::xml_node paragraph_properties_;  // of the paragraph being read
  std::string run_on_;                   // the text of paragraphs whose ends were deleted
  bool has_text_ = false;
  int64_t num_pictures_ = 0;
};

}  // namespace

Document read_docx(std::string_view bytes, const std::string& name) {
  return DocxReader(bytes, name).read();
}

}  // namespace sfi
