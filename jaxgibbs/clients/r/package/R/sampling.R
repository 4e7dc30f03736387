# rjags' functions that move a model. Each hands a model that JAGS made to rjags.

adapt <- function(object, n.iter, end.adaptation = FALSE, ...) {
  if (!is_ours(object)) return(in_jags("adapt", object)(object, n.iter, end.adaptation, ...))
  ask(object$jaxgibbs, "adapt", iterations = if (missing(n.iter)) 0 else whole(n.iter, "n.iter", 0))
}

update.jaxgibbs <- function(object, n.iter = 1, by = 0, progress.bar = getOption("jags.pb", "text"), ...) {
  if (!is_ours(object)) return(in_jags("update.jags", object)(object, n.iter, by, progress.bar, ...))
  n.iter <- whole(n.iter, "n.iter", 0)
  ask(object$jaxgibbs, "update", iterations = n.iter, progress = n.iter >= 100 && wants_bar(progress.bar))
  invisible()
}

monitored <- function(model, call, names, types, n.iter, thin, progress, na.rm = FALSE) {
  if (!is.character(names) || !length(names) || anyNA(names)) fail("model", "variable.names must name some variables.")
  count <- max(length(names), length(types))
  if (!is.character(types) || !all(c(length(names), length(types)) %in% c(1, count))) {
    fail("model", "type must be one monitor type, or one for each of variable.names.")
  }
  thin <- whole(thin, "thin", 1)
  n.iter <- whole(n.iter, "n.iter", thin)
  ask(model$jaxgibbs, call, names = rep_len(enc2utf8(as.vector(names)), count), types = rep_len(as.vector(types), count),
      iterations = n.iter, thin = thin, na.rm = as.double(isTRUE(na.rm)), progress = progress && n.iter >= 100)
}

jags.samples <- function(model, variable.names, n.iter, thin = 1, type = "trace", force.list = FALSE, ...) {
  if (!is_ours(model)) return(in_jags("jags.samples", model)(model, variable.names, n.iter, thin, type, force.list, ...))
  found <- monitored(model, "arrays", variable.names, type, n.iter, thin, wants_bar(...))
  if (inherits(model, "jaxgibbs")) found <- lapply(found, lapply, `attr<-`, "class", c("jaxgibbs_array", "mcarray"))
  if (force.list || length(found) > 1) found else found[[1]]
}

coda.samples <- function(model, variable.names = NULL, n.iter, thin = 1, na.rm = TRUE, ...) {
  if (!is_ours(model)) return(in_jags("coda.samples", model)(model, variable.names, n.iter, thin, na.rm, ...))
  requireNamespace("coda", quietly = TRUE)  # for the methods of the result
  monitored(model, "coda", variable.names, "trace", n.iter, thin, wants_bar(...), na.rm)
}

dic.samples <- function(model, n.iter, thin = 1, type = "pD", ...) {
  if (!is_ours(model)) return(in_jags("dic.samples", model)(model, n.iter, thin, type, ...))
  if (model$nchain() < 2) fail("model", "the penalties compare chains.\nMake the model with n.chains of 2 or more.")
  found <- monitored(model, "dic", c("deviance", match.arg(type, c("pD", "popt"))), "mean", n.iter, thin, wants_bar(...))
  if (inherits(model, "jaxgibbs")) class(found) <- c("jaxgibbs_dic", "dic")
  found
}
