#include "documents/word_package.h"

#include <array>

#include "common/utf8.h"
#include "documents/formats.h"

namespace sfi {
namespace {

// The paths in the archive that a list of relations gives for `kind`.
std::vector<std::string> targets_of(pugi::xml_node relations, std::string_view kind,
                                    const std::filesystem::path& folder) {
  std::vector<std::string> paths;
  for (const pugi::xml_node relation : relations.children()) {
    const std::string_view type = relation.attribute("Type").value();
    if (type.substr(type.rfind('/') + 1) != kind) continue;
    paths.push_back(
        (folder / relation.attribute("Target").value()).lexically_normal().relative_path());
  }
  return paths;
}

}  // namespace

std::string_view local_name(const char* name) {
  const std::string_view whole(name);
  return whole.substr(whole.find(':') + 1);
}

pugi::xml_node child_named(pugi::xml_node parent, std::string_view name) {
  return parent.find_child([&](pugi::xml_node node) { return local_name(node.name()) == name; });
}

pugi::xml_attribute attribute_named(pugi::xml_node node, std::string_view name) {
  return node.find_attribute(
      [&](pugi::xml_attribute attribute) { return local_name(attribute.name()) == name; });
}

WordPackage::WordPackage(std::string_view bytes, std::string name) : name_(std::move(name)) {
  zip_source_t* source = ::zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr);
  archive_.reset(::zip_open_from_source(source, ZIP_RDONLY, nullptr));
  if (!archive_) {
    ::zip_source_free(source);
    refuse_as_damaged("its zip archive does not open");
  }
  const std::vector<std::string> mains = targets_of(parse("_rels/.rels"), "officeDocument", "");
  if (!mains.empty()) body_ = child_named(parse(mains.front()), "body");
  if (body_.empty()) refuse_as_damaged("it holds no document");
  const std::filesystem::path main_part = mains.front();
  folder_ = main_part.parent_path();
  const std::string relations = main_part.parent_path() / "_rels" / main_part.filename() += ".rels";
  if (::zip_name_locate(archive_.get(), relations.c_str(), ZIP_FL_NOCASE) >= 0)
    relations_ = parse(relations);
}

void WordPackage::refuse_as_damaged(std::string_view cause) const {
  refuse("{} is damaged, or is not a Word file ({}): open it, and save it again as .docx", name_,
         cause);
}

// The sizes that an archive states may be false, so the bytes are counted as they come.
std::string WordPackage::unzip(const std::string& path) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      ::zip_fopen(archive_.get(), path.c_str(), ZIP_FL_NOCASE), ::zip_fclose);
  if (!file) refuse_as_damaged(excerpt(path) + ": " + ::zip_strerror(archive_.get()));
  std::string bytes;
  std::array<char, 64 * kKiB> block{};
  while (const zip_int64_t count = ::zip_fread(file.get(), block.data(), block.size())) {
    if (count < 0) refuse_as_damaged(excerpt(path) + ": " + ::zip_file_strerror(file.get()));
    num_unzipped_ += count;
    if (num_unzipped_ > kMaxExpandedBytes) {
      refuse("{} expands to more than the limit of {}: split it, or save it as PDF", name_,
             format_bytes(kMaxExpandedBytes));
    }
    bytes.append(block.data(), count);
  }
  return bytes;
}

// pugixml expands no entity that a file defines, and fetches nothing.
pugi::xml_node WordPackage::parse(const std::string& path) {
  const std::string bytes = unzip(path);
  pugi::xml_document& document = parsed_.emplace_back();
  const pugi::xml_parse_result result = document.load_buffer(
      bytes.data(), bytes.size(), pugi::parse_default | pugi::parse_ws_pcdata_single);
  if (result.status == pugi::status_out_of_memory) throw std::bad_alloc();
  if (result.status != pugi::status_ok)
    refuse_as_damaged(excerpt(path) + ": " + result.description());
  return document.document_element();
}

std::vector<pugi::xml_node> WordPackage::parts(std::string_view kind) {
  std::vector<pugi::xml_node> roots;
  for (const std::string& path : targets_of(relations_, kind, folder_))
    roots.push_back(parse(path));
  return roots;
}

pugi::xml_node WordPackage::part(std::string_view kind) {
  const std::vector<pugi::xml_node> roots = parts(kind);
  return roots.empty() ? pugi::xml_node() : roots.front();
}

}  // namespace sfi
