# Methods for the results of this package's own models, where rjags may be missing.

summary.jaxgibbs_array <- function(object, FUN = mean, ...) {
  extents <- dim(object)
  is_draws <- seq_along(extents) %in% which(names(extents) %in% c("iteration", "chain"))
  cells <- unname(extents[!is_draws])
  values <- array(object, c(cells, prod(extents[is_draws])))
  stat <- if (any(is_draws)) apply(values, seq_along(cells), FUN, ...) else array(values, cells)
  list(stat = stat, drop.dims = extents[is_draws])
}

print.jaxgibbs_array <- function(x, ...) {
  cat("Means of the", attr(x, "type"), "monitor of", attr(x, "varname"), "\n")
  print(summary(x)$stat, ...)
  invisible(x)
}

print.jaxgibbs_dic <- function(x, digits = 5, ...) {
  parts <- c(sum(x$deviance), sum(x$penalty))
  shown <- signif(c(sum(parts), parts), digits)
  cat("Penalized deviance ", shown[1], " = mean deviance ", shown[2], " + ", x$type, " ", shown[3], "\n", sep = "")
  invisible(x)
}

`-.jaxgibbs_dic` <- function(e1, e2) {
  if (!identical(e1$type, e2$type) || length(e1$deviance) != length(e2$deviance)) {
    fail("model", "only results with the same penalty and the same observed nodes can be subtracted.")
  }
  structure(c(e1$deviance + e1$penalty) - c(e2$deviance + e2$penalty), class = c("jaxgibbs_diffdic", "diffdic"))
}

print.jaxgibbs_diffdic <- function(x, digits = 5, ...) {
  shown <- signif(c(sum(x), sqrt(length(x) * stats::var(unclass(x)))), digits)
  cat("The penalized deviances differ by ", shown[1], ", with standard error ", shown[2], "\n", sep = "")
  invisible(x)
}
