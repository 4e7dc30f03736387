# The forms in which rjags takes a model, its data and its initial values, as plain lists of doubles.

read_code <- function(file) {
  if (inherits(file, "connection")) return(readLines(file, warn = FALSE))
  if (!is.character(file) || length(file) != 1) fail("model", "file must be one path, or a connection.")
  if (dir.exists(file) || (file.access(file, 4) != 0 && !grepl("^[a-z]+://", file))) {
    fail("model", "cannot read the model file ", dQuote(strtrim(file, 200), FALSE),
         ".\nGive a path, or the model's text as textConnection(text).")
  }
  readLines(file, warn = FALSE)
}

whole <- function(x, name, least) {
  if (!is.numeric(x) || length(x) != 1 || !is.finite(x) || x < least) {
    fail("model", name, " must be one number of at least ", least, ".")
  }
  floor(as.double(x))
}

check_names <- function(values, what) {
  keys <- names(values)
  if (!is.list(values) || length(keys) < length(values) || anyNA(keys) || !all(nzchar(keys))) {
    fail("data", what, " must be a list in which every element has a name.")
  }
  if (anyDuplicated(keys)) fail("data", what, " give ", keys[anyDuplicated(keys)], " twice.")
}

# As in rjags, a factor counts by its codes, and text or a list that spells numbers counts as those.
as_doubles <- function(x, name, what) {
  if (is.data.frame(x) && all(vapply(x, is.numeric, NA))) x <- as.matrix(x)
  numbers <- if (!is.data.frame(x)) tryCatch(as.double(x), warning = function(w) NULL, error = function(e) NULL)
  if (is.null(numbers)) {
    fail("data", name, " in ", what, " is not numeric, but of class ", class(x)[1],
         ".\nConvert it, as with as.integer(factor()) or data.matrix().")
  }
  structure(numbers, dim = if (length(dim(x)) > 1) as.vector(dim(x)))
}

all_as_doubles <- function(values, what) {
  values <- values[!vapply(values, is.null, NA)]
  Map(as_doubles, values, names(values), rep(what, length(values)))
}

read_data <- function(data, variables) {
  if (is.environment(data)) {
    data <- mget(variables, data, mode = "numeric", ifnotfound = list(NULL))
  }
  if (is.null(data)) return(list())
  check_names(data, "the data")
  for (name in setdiff(names(data), variables)) {
    warning(condition(list(kind = "model", message = sprintf('Unused variable "%s" in data', name)), "warning"))
  }
  all_as_doubles(as.list(data)[names(data) %in% variables], "the data")
}

read_inits <- function(inits, chains) {
  if (is.function(inits)) {
    make <- inits
    inits <- lapply(seq_len(chains), function(k) if ("chain" %in% names(formals(make))) make(chain = k) else make())
  } else if (!length(inits) || !is.null(names(inits))) {
    inits <- rep(list(inits), chains)
  }
  if (!is.list(inits) || length(inits) != chains) {
    fail("data", "inits must be a named list, a function, or a list with one named list for each of the ", chains,
         " chains.")
  }
  lapply(seq_len(chains), function(k) {
    own <- if (is.null(inits[[k]])) list() else inits[[k]]
    what <- paste("the initial values of chain", k)
    check_names(own, what)
    generator <- own[[".RNG.name"]]
    own[[".RNG.name"]] <- NULL
    c(all_as_doubles(as.list(own), what), if (length(generator)) list(.RNG.name = as.character(generator)))
  })
}

# R's own generator is used only if some chain has no seed, so that set.seed() fixes the draws.
fallback_seed <- function(inits) {
  seeded <- vapply(inits, function(own) any(c(".RNG.seed", ".RNG.state") %in% names(own)), NA)
  if (all(seeded)) 0 else as.double(sample.int(.Machine$integer.max, 1))
}

wants_bar <- function(progress.bar = getOption("jags.pb", "text"), ...) {
  interactive() && !is.null(progress.bar) && !identical(progress.bar, "none")
}
