// Compiles HLSL with one of Microsoft's compilers, with the flags that wgpu gives it.
//
//   compile FXC|DXC PROFILE ENTRY <source >bytecode
//
// The exit status is 3 if the compiler refuses the source, and 2 if it cannot be used.

#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include <windows.h>

#define COBJMACROS
#include <d3dcompiler.h>

// MinGW has no header for DXC. Its blobs begin as ID3DBlob does, and these are the other methods used.
static const GUID DXC_COMPILER = {0x73e22d93, 0xe6ce, 0x47f3, {0xb5, 0xbf, 0xf0, 0x66, 0x4f, 0x39, 0xc1, 0xb0}};
static const GUID IDXC_COMPILER3 = {0x228b4687, 0x5a6a, 0x4730, {0x90, 0x0c, 0x97, 0x02, 0xb2, 0x20, 0x3f, 0x54}};
static const GUID IDXC_RESULT = {0xcedb484a, 0xd4e9, 0x445a, {0xb9, 0x91, 0xca, 0x21, 0xca, 0x15, 0x7d, 0xc2}};

typedef struct {
  const char *text;
  size_t size;
  UINT encoding;
} Source;

typedef struct {
  void *unknown[3];
  HRESULT (*status)(void *self, HRESULT *status);
  HRESULT (*bytecode)(void *self, ID3DBlob **blob);
  HRESULT (*errors)(void *self, ID3DBlob **blob);
} **Result;

typedef struct {
  void *unknown[3];
  HRESULT (*compile)(void *self, const Source *, LPCWSTR *arguments, UINT count, void *includes, REFIID, Result *);
} **Compiler;

static void require(BOOL holds, const char *what) {
  if (!holds) {
    fprintf(stderr, "%s\n", what);
    exit(2);
  }
}

static void *function_of(const char *library, const char *name) {
  void *function = GetProcAddress(LoadLibraryA(library), name);
  if (!function) fprintf(stderr, "%s: ", library);
  require(function != NULL, "missing or damaged");
  return function;
}

static HRESULT fxc(Source source, LPCWSTR profile, LPCWSTR entry, ID3DBlob **bytecode, ID3DBlob **errors) {
  pD3DCompile compile = function_of("d3dcompiler_47.dll", "D3DCompile");
  char narrow_profile[16], narrow_entry[256];
  snprintf(narrow_profile, sizeof narrow_profile, "%ls", profile);
  snprintf(narrow_entry, sizeof narrow_entry, "%ls", entry);
  return compile(source.text, source.size, "kernel", NULL, NULL, narrow_entry, narrow_profile,
                 D3DCOMPILE_ENABLE_STRICTNESS, 0, bytecode, errors);
}

static HRESULT dxc(Source source, LPCWSTR profile, LPCWSTR entry, ID3DBlob **bytecode, ID3DBlob **errors) {
  HRESULT (*create)(REFCLSID, REFIID, Compiler *) = function_of("dxcompiler.dll", "DxcCreateInstance");
  LPCWSTR arguments[] = {L"kernel", L"-E", entry, L"-T", profile, L"-HV", L"2018", L"-no-warnings", L"-Ges"};
  Compiler compiler;
  Result result;
  HRESULT status;
  require(SUCCEEDED(create(&DXC_COMPILER, &IDXC_COMPILER3, &compiler)) &&
              SUCCEEDED((*compiler)->compile(compiler, &source, arguments, ARRAYSIZE(arguments), NULL,
                                             &IDXC_RESULT, &result)) &&
              SUCCEEDED((*result)->status(result, &status)) && SUCCEEDED((*result)->errors(result, errors)) &&
              SUCCEEDED((*result)->bytecode(result, bytecode)),
          "DXC gave no result");
  // wgpu takes any message from DXC for a failure.
  return *errors && ID3D10Blob_GetBufferSize(*errors) > 1 ? E_FAIL : status;
}

static void put(ID3DBlob *blob, FILE *file) {
  _setmode(_fileno(file), _O_BINARY);
  if (blob) fwrite(ID3D10Blob_GetBufferPointer(blob), 1, ID3D10Blob_GetBufferSize(blob), file);
}

int wmain(int count, wchar_t **arguments) {
  require(count == 4, "usage: compile FXC|DXC PROFILE ENTRY <source >bytecode");
  static char text[1 << 24];
  Source source = {text, fread(text, 1, sizeof text, stdin), CP_UTF8};
  require(feof(stdin), "the source is too long");
  ID3DBlob *bytecode = NULL, *errors = NULL;
  HRESULT status = (wcscmp(arguments[1], L"FXC") ? dxc : fxc)(source, arguments[2], arguments[3], &bytecode, &errors);
  put(errors, stderr);
  put(bytecode, stdout);
  return FAILED(status) ? 3 : 0;
}
