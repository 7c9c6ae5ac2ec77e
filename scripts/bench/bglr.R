# Time BGLR's BayesC on request: Rscript bglr.R NAME DATA N P S FAMILY. Protocol: see worker.py.
suppressMessages(library(BGLR))

ITERATIONS_PER_EFFORT <- 10
BURN_IN_FRACTION <- 0.1
MAX_GRAM_COLUMNS <- 6000
LARGE_COUNT <- 1e9  # prior counts and degrees of freedom large enough to fix the hyperparameters
NEAR_ZERO <- 1e-8

arguments <- commandArgs(trailingOnly = TRUE)
n <- as.integer(arguments[3])
p <- as.integer(arguments[4])
data <- matrix(readBin(arguments[2], "double", n * (p + 1)), n)
y <- data[, 1]
prior <- list(
  model = "BayesC", probIn = as.numeric(arguments[5]) / p, counts = LARGE_COUNT,
  df0 = LARGE_COUNT, S0 = LARGE_COUNT
)

sample_pip <- function(X, effort) {
  draw_count <- round(ITERATIONS_PER_EFFORT * effort)
  burn_in_count <- max(1, round(BURN_IN_FRACTION * draw_count))
  output_prefix <- file.path(tempdir(), "run")
  fit <- if (p <= MAX_GRAM_COLUMNS) {
    # With no intercept, df0 = -1 removes the degree of freedom used by centring.
    BLRCross(
      y = y, XX = crossprod(X), Xy = drop(crossprod(X, y)), priors = list(prior),
      idPriors = rep(1, p), nIter = draw_count + burn_in_count, burnIn = burn_in_count, thin = 1,
      S0 = NEAR_ZERO, df0 = -1, verbose = FALSE, saveAt = output_prefix
    )
  } else {
    BGLR(
      y = y, ETA = list(c(list(X = X), prior)), nIter = draw_count + burn_in_count,
      burnIn = burn_in_count, thin = 1, S0 = NEAR_ZERO, df0 = NEAR_ZERO, verbose = FALSE,
      saveAt = output_prefix
    )
  }
  fit$ETA[[1]]$d
}

requests <- file("stdin", "r")
while (length(line <- readLines(requests, 1))) {
  request <- scan(text = line, quiet = TRUE)
  set.seed(request[2])
  columns <- sample(p)
  X <- data[, 1 + columns]
  time <- system.time(pip <- suppressMessages(sample_pip(X, request[1])))
  cat(format(c(time[[1]] + time[[2]], 0, pip[order(columns)]), digits = 15), "\n")
  flush(stdout())
}
