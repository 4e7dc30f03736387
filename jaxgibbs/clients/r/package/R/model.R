# The model object. It holds its text, data and chains, so it survives saving and travels to workers.

jags.model <- function(file, data = NULL, inits, n.chains = 1, n.adapt = 1000, quiet = FALSE, ...) {
  model <- new_model(file, data, if (!missing(inits)) inits, n.chains, n.adapt, quiet)
  structure(model, class = c("jaxgibbs", "jags"))
}

new_model <- function(file, data, inits, n.chains, n.adapt, quiet, advice = NULL) {
  self <- new.env(parent = emptyenv())
  self$code <- read_code(file)
  chains <- whole(n.chains, "n.chains", 1)
  definition <- list(code = enc2utf8(self$code), name = if (is.character(file)) enc2utf8(basename(file)), chains = chains)
  self$variables <- value_of(exchange(list(call = "variables", definition = definition), FALSE), advice)
  definition$data <- read_data(data, self$variables)
  inits <- read_inits(inits, chains)
  if (!isTRUE(quiet)) cat("Compiling the model with jaxgibbs\n")
  request <- list(call = "start", definition = definition, inits = inits, seed = fallback_seed(inits),
                  iterations = whole(n.adapt, "n.adapt", 0))
  reply <- exchange(request, FALSE)
  started <- value_of(reply, advice)
  self$definition <- c(definition, list(seed = started$seed))
  list2env(c(started[c("key", "made")], reply[c("saved", "iteration")]), self)
  methods_of(self)
}

methods_of <- function(self) {
  force(self)
  list(
    ptr = function() {
      fail("model", "this model was made by jaxgibbs, and JAGS cannot run it.\n",
           "Call jaxgibbs::use_jaxgibbs() first. If you have, this code calls JAGS's C interface: ",
           "make the model after jaxgibbs::use_jaxgibbs(FALSE).")
    },
    data = function() {
      data <- self$definition$data
      data[names(self$made)] <- self$made
      data[order(as.character(names(data)), method = "radix")]
    },
    model = function() self$code,
    state = function(internal = FALSE) {
      if (is.null(self$state)) self$state <- ask(self, "state", progress = wants_bar())
      if (internal) self$state else lapply(self$state, function(own) own[!startsWith(names(own), ".RNG.")])
    },
    nchain = function() as.integer(self$definition$chains),
    iter = function() as.integer(self$iteration),
    # The chains are always up to date, and Python compiles the model again whenever it needs to.
    sync = function() invisible(),
    recompile = function() invisible(),
    jaxgibbs = self
  )
}

is_ours <- function(model) is.list(model) && is.environment(model[["jaxgibbs"]])

# The model moves on only if the whole call succeeds.
ask <- function(self, call, ..., progress = FALSE) {
  request <- list(call = call, key = self$key, saved = self$saved, ...)
  reply <- exchange(request, progress)
  if (isTRUE(reply$lost)) reply <- exchange(c(request, list(definition = self$definition)), progress)
  if (is.null(reply$error)) list2env(c(reply[c("saved", "iteration")], list(state = NULL)), self)
  value_of(reply)
}

print.jaxgibbs <- function(x, ...) {
  cat(sprintf("A jaxgibbs model with %d chains at iteration %d:\n", x$nchain(), x$iter()), x$model(), sep = "\n")
  invisible(x)
}

coef.jaxgibbs <- function(object, chain = 1, ...) object$state()[[whole(chain, "chain", 1)]]

variable.names.jaxgibbs <- function(object, ...) {
  if (!is_ours(object)) return(in_jags("variable.names.jags", object)(object, ...))
  object$jaxgibbs$variables
}

nchain <- function(model) if (is_ours(model)) model$nchain() else in_jags("nchain", model)(model)

list.samplers <- function(object) {
  if (!is_ours(object)) return(in_jags("list.samplers", object)(object))
  ask(object$jaxgibbs, "samplers")
}

load.module <- function(name, ...) {
  if (!isNamespaceLoaded("rjags")) return(invisible())
  load <- rjags_own("load.module")
  # jaxgibbs has wiener built in, but JAGS has it only if it was installed apart.
  if (identical(name, "wiener")) try(load(name, ...), silent = TRUE) else load(name, ...)
  invisible()
}
