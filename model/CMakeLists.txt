sfi_library(model PUBLIC sfi_text)
