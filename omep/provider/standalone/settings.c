/* What the library needs to know of a session's options. */

#define OPTION_PREFIX "ep.onnxmlirprovider."

typedef struct {
  bool is_trusted, exact_bytes;
  char *context_path; /* ep.context_file_path, from malloc */
  refusal mistake;    /* An error now would make some bindings retry on the CPU, so it waits. */
} session_settings;

static bool is_word_in_any_case(text word, text lower) {
  while (*lower && (*word >= 'A' && *word <= 'Z' ? *word + 32 : *word) == *lower) word++, lower++;
  return !*word && !*lower;
}

static bool read_switch(text value, text source, refusal *why) {
  if (!strcmp(value, "1") || is_word_in_any_case(value, "true")) return true;
  if (*value && strcmp(value, "0") && !is_word_in_any_case(value, "false"))
    refuse(why, "%s must be 0 or 1, not '%s'.", source, value);
  return false;
}

static void warn_of_option(ort_object logger, text name) {
  refusal note = {""};
  refuse(&note, "the option %s has no effect: this library takes only trust_compiled_model", name);
  log_message(logger, ORT_LOG_WARNING, note.text);
}

static ort_status read_settings(ort_object options, ort_object logger, session_settings *settings) {
  ort_object pairs = NULL;
  const text *keys, *values;
  size_t count = 0;
  ort_status status = ort.GetSessionOptionsConfigEntries(options, &pairs);
  if (status) return status;
  ort.GetKeyValuePairs(pairs, &keys, &values, &count);
  text source = "OMEP_TRUST_COMPILED_MODEL", trust = getenv(source), path = "";
  for (size_t i = 0; i < count; i++) {
    if (!strcmp(keys[i], "session.x64quantprecision"))
      settings->exact_bytes = !strcmp(values[i], "1");
    if (!strcmp(keys[i], "ep.context_file_path")) path = values[i];
    if (strncmp(keys[i], OPTION_PREFIX, strlen(OPTION_PREFIX))) continue;
    text name = keys[i] + strlen(OPTION_PREFIX);
    if (!strcmp(name, "trust_compiled_model"))
      source = "The option trust_compiled_model", trust = values[i];
    else if (strcmp(name, "_asked")) warn_of_option(logger, name);
  }
  settings->is_trusted = trust && read_switch(trust, source, &settings->mistake);
  if (!(settings->context_path = path_beside("", bytes_of(path))))
    out_of_memory(&settings->mistake);
  ort.ReleaseKeyValuePairs(pairs);
  return NULL;
}

/* The C interface can set the size of the session's pool but not read it: find its place, as
 * terminate.c does. Unless just one number changes, assume ONNX Runtime's default. */
static int64_t pool_size(ort_object options) {
  enum { MARK = 0x5EED, MOST_THREADS = 4096 };
  ort_object probe = NULL;
  int threads = 0;
  if (known(ort.CreateSessionOptions(&probe))) {
    int before[1024], after[1024];
    size_t size = system_block_size(probe), changes = 0, place = 0;
    if (size > sizeof before) size = sizeof before;
    memcpy(before, probe, size);
    known(ort.SetIntraOpNumThreads(probe, MARK));
    memcpy(after, probe, size);
    for (size_t i = 0; i < size / sizeof(int); i++)
      if (before[i] != after[i]) changes++, place = i;
    if (changes == 1 && after[place] == MARK) memcpy(&threads, (int *)options + place, sizeof(int));
    ort.ReleaseSessionOptions(probe);
  }
  return threads > 0 && threads <= MOST_THREADS ? threads : system_physical_cores();
}
