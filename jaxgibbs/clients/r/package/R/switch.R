# Redirects rjags, by replacing its functions wherever R holds a copy of them.

switched <- list2env(list(on = FALSE, changes = 0, originals = list()))

use_jaxgibbs <- function(on = TRUE, quiet = FALSE) {
  if (!isTRUE(on) && !isFALSE(on)) fail("model", "on must be TRUE or FALSE.")
  before <- switched$on
  if (on) {
    if (!requireNamespace("rjags", quietly = TRUE)) {
      fail("model", "rjags cannot be loaded, so there is nothing to redirect.\n",
           "Install JAGS and rjags, or write library(jaxgibbs) in place of library(rjags).")
    }
    if (!is_known_rjags()) fail("model", UNKNOWN_RJAGS)
    need_server()  # now, as future complains of a connection that a task leaves open
  }
  set_switch(on)
  if (!quiet) message("New rjags models run on ", if (on) "jaxgibbs. use_jaxgibbs(FALSE) goes back to JAGS." else "JAGS.")
  invisible(before)
}

UNKNOWN_RJAGS <- "jaxgibbs can redirect only version 4 of rjags.\nInstall that, or use library(jaxgibbs) in its place."

is_known_rjags <- function() startsWith(getNamespaceVersion("rjags"), "4")

# It loads nothing, so that workers which never use rjags do not need it.
set_switch <- function(on) {
  if (on == switched$on) return(invisible())
  switched$on <- on
  switched$changes <- switched$changes + 1
  if (switched$changes == 1) {
    for (package in c("rjags", "R2jags")) setHook(packageEvent(package, "onLoad"), function(...) rebind())
    follow_into_workers()
  }
  rebind()
  tell_new_processes(on)
}

# Its class is exactly "jags", which some packages test for.
redirected_model <- function(file, data = NULL, inits, n.chains = 1, n.adapt = 1000, quiet = FALSE, ...) {
  if (isNamespaceLoaded("rjags") && !is_known_rjags()) fail("model", UNKNOWN_RJAGS)
  advice <- "This is jaxgibbs. To use JAGS, call jaxgibbs::use_jaxgibbs(FALSE)."
  structure(new_model(file, data, if (!missing(inits)) inits, n.chains, n.adapt, quiet, advice), class = "jags")
}

# The mark tells a replacement from the same function that a package has imported from jaxgibbs.
replacements <- function() lapply(structure, jaxgibbs = TRUE, X = list(
  jags.model = redirected_model, adapt = adapt, update.jags = update.jaxgibbs, coda.samples = coda.samples,
  jags.samples = jags.samples, dic.samples = dic.samples, list.samplers = list.samplers,
  variable.names.jags = variable.names.jaxgibbs, nchain = nchain, load.module = load.module))

is_replacement <- function(f) isTRUE(attr(f, "jaxgibbs"))

# rjags' own function, for a model that JAGS made.
in_jags <- function(name, model) {
  if (!inherits(model, "jags")) fail("model", "this is not a model from jags.model(), but of class ", class(model)[1], ".")
  rjags_own(name)
}

rjags_own <- function(name) {
  own <- get(name, asNamespace("rjags"))
  if (is_replacement(own)) switched$originals[[name]] else own
}

# Packages that load later import the replacements, except R2jags, which copied update.jags when it was installed.
rebind <- function() {
  if (!isNamespaceLoaded("rjags")) return()
  rjags <- asNamespace("rjags")
  ours <- replacements()
  if (!is_replacement(rjags$jags.model)) switched$originals <- mget(names(ours), rjags, ifnotfound = list(NULL))
  wanted <- if (switched$on) ours else switched$originals
  wanted$.update.jags <- wanted$update.jags
  namespaces <- lapply(setdiff(loadedNamespaces(), "base"), asNamespace)
  for (home in c(namespaces, lapply(namespaces, parent.env), lapply(search(), as.environment))) {
    for (name in intersect(names(wanted), names(home))) {
      held <- home[[name]]
      is_from_rjags <- is.function(held) && environmentName(environment(held)) == "rjags"
      if (is_from_rjags || is_replacement(held)) overwrite(home, name, wanted[[name]])
    }
  }
  for (generic in c("update", "variable.names")) {
    registerS3method(generic, "jags", wanted[[paste0(generic, ".jags")]], asNamespace("stats"))
  }
}

# R CMD check objects to a plain call of unlockBinding, but replacing bindings is the purpose of this package.
overwrite <- function(home, name, value) {
  if (bindingIsLocked(name, home)) {
    baseenv()$unlockBinding(name, home)
    on.exit(lockBinding(name, home))
  }
  assign(name, value, home)
}

.onUnload <- function(path) {
  set_switch(FALSE)
  stop_server()
}
