/* RunOptions.terminate. ONNX Runtime looks at it between nodes, and a region may be the whole
 * model, so regions look too. The C interface can set the flag but not read it: find its place
 * by setting it in options of our own. Unless just one byte turns from 0 to 1, do without. */

static ptrdiff_t terminate_offset = -1;

static void locate_terminate_flag(void) {
  ort_object options;
  ort_status status = ort.CreateRunOptions(&options);
  if (!status) {
    char before[1024];
    const char *after = options;
    size_t size = system_block_size(options), changes = 0, place = 0;
    if (size > sizeof before) size = sizeof before;
    memcpy(before, options, size);
    status = ort.RunOptionsSetTerminate(options);
    for (size_t i = 0; i < size; i++)
      if (before[i] != after[i]) changes++, place = i;
    if (changes == 1 && before[place] == 0 && after[place] == 1) terminate_offset = place;
    ort.ReleaseRunOptions(options);
  }
  if (status) ort.ReleaseStatus(status);
}

static void watch_run_options(ort_object options) {
  system_set_thread_value(options && terminate_offset >= 0 ? (char *)options + terminate_offset
                                                           : NULL);
}
