# R processes that start while use_jaxgibbs() is on source this file.
# R CMD INSTALL is left alone, as a package could store a copy of a redirected function for good.
if (!nzchar(Sys.getenv("R_INSTALL_PKG"))) {
  loadNamespace("jaxgibbs", lib.loc = c(Sys.getenv("JAXGIBBS_R_LIBRARY"), .libPaths()))$set_switch(TRUE)
}
if (file.exists(Sys.getenv("JAXGIBBS_R_TESTS"))) source(Sys.getenv("JAXGIBBS_R_TESTS"))
