// The XML parts in a Word file's zip archive.
#pragma once

#include <zip.h>

#include <list>
#include <memory>
#include <pugixml.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace sfi {

// These ignore the prefix of a name, which a file may choose freely.
std::string_view local_name(const char* name);
pugi::xml_node child_named(pugi::xml_node parent, std::string_view name);
pugi::xml_attribute attribute_named(pugi::xml_node node, std::string_view name);
// The `val` of a child, which is how Word gives most settings.
inline pugi::xml_attribute setting(pugi::xml_node parent, std::string_view name) {
  return attribute_named(child_named(parent, name), "val");
}

// Nodes stay valid as long as the package. Failures throw InputError.
class WordPackage {
 public:
  // `bytes` must outlive the package.
  WordPackage(std::string_view bytes, std::string name);

  pugi::xml_node body() const { return body_; }
  // The root of each part that the document refers to as `kind`, such as "footnotes" or "header".
  std::vector<pugi::xml_node> parts(std::string_view kind);
  // The first of those, or an empty node.
  pugi::xml_node part(std::string_view kind);

 private:
  [[noreturn]] void refuse_as_damaged(std::string_view cause) const;
  std::string unzip(const std::string& path);
  pugi::xml_node parse(const std::string& path);

  std::string name_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive_{nullptr, ::zip_discard};
  int64_t num_unzipped_ = 0;
  std::list<pugi::xml_document> parsed_;
  std::string folder_;  // of the main part
  pugi::xml_node body_, relations_;
};

}  // namespace sfi
