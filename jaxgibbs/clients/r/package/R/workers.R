# Carries the switch to other R processes, which would otherwise run JAGS in silence. Forks inherit it.

# Every R process sources the file that R_TESTS names as it starts, even with --vanilla.
tell_new_processes <- function(on) {
  startup <- system.file("startup.R", package = "jaxgibbs", lib.loc = own_library())
  if (on && Sys.getenv("R_TESTS") != startup) {
    Sys.setenv(JAXGIBBS_R_TESTS = Sys.getenv("R_TESTS"), JAXGIBBS_R_LIBRARY = own_library(), R_TESTS = startup)
  } else if (!on) {
    Sys.setenv(R_TESTS = Sys.getenv("JAXGIBBS_R_TESTS"))
    Sys.unsetenv(c("JAXGIBBS_R_TESTS", "JAXGIBBS_R_LIBRARY", if (!nzchar(Sys.getenv("R_TESTS"))) "R_TESTS"))
  }
}

follow_into_workers <- function() {
  # A cluster may be older than the switch, or on other machines. So each task that it is sent sets the switch.
  wrap("parallel", "postNode", function(post) function(con, type, value = NULL, tag = NULL) {
    if (type == "EXEC") {
      value$args <- list(value$fun, value$args, switched$on, switched$changes, own_library())
      value$fun <- run_task
    }
    post(con, type, value, tag)
  })
  # callr clears R_TESTS.
  wrap("callr", "rcmd_safe_env", function(variables) function() {
    if (switched$on) replace(variables(), "R_TESTS", Sys.getenv("R_TESTS")) else variables()
  })
}

# Replaces a package's function by `change` of it, now or whenever the package loads.
wrap <- function(package, name, change) {
  apply_change <- function(...) {
    home <- asNamespace(package)
    original <- home[[name]]
    overwrite(home, name, change(original))
  }
  setHook(packageEvent(package, "onLoad"), apply_change)
  if (isNamespaceLoaded(package)) apply_change()
}

# A worker follows each change once, so that its own call of use_jaxgibbs() then holds.
follow <- function(on, change) {
  if (!identical(change, switched$followed)) set_switch(on)
  switched$followed <- change
}

# It runs in a worker, which may not have found this package yet.
run_task <- function(fun, args, on, change, folder) {
  if (on && !requireNamespace("jaxgibbs", lib.loc = c(folder, .libPaths()), quietly = TRUE)) {
    stop("this worker lacks the R package jaxgibbs, and would run JAGS in its place.\n",
         "Run `jaxgibbs install-r` on its machine, or call jaxgibbs::use_jaxgibbs(FALSE).", call. = FALSE)
  }
  if (isNamespaceLoaded("jaxgibbs")) asNamespace("jaxgibbs")$follow(on, change)
  do.call(fun, args, quote = TRUE)
}
environment(run_task) <- baseenv()
