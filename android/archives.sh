# shellcheck shell=bash
# The jar, the AAR with its POM, and the sample APK. Sourced by build.sh.

STAGE=$ROOT/target/archives
TARGET_SDK=35
VERSION=$(awk -F'"' '/^version/ {print $2; exit}' "$ROOT/Cargo.toml")
JAVAC=(javac --release 8 -encoding UTF-8 -g '-Xlint:all,-options' -Werror)

new_folder() { rm -rf "$1" && mkdir -p "$1"; }

build_jar() {
  have javac || die "cannot build the Java classes: install a JDK, of version 11 or later"
  new_folder "$STAGE/classes"
  "${JAVAC[@]}" -Xdoclint:all/protected -d "$STAGE/classes" android/java/dev/coretap/*.java
  jar cf "$STAGE/coretap.jar" -C "$STAGE/classes" .
  publish "$STAGE/coretap.jar" "$DIST/host/coretap.jar"
}

# copy_libraries FOLDER
copy_libraries() {
  local abi
  for abi in "${ABIS[@]}"; do
    mkdir -p "$1/$abi" && cp "$DIST/jni/$abi/libcoretap.so" "$1/$abi"
  done
}

# Also as a Maven repository, where an IDE finds the sources and with them the Javadoc.
build_aar() {
  local aar=$STAGE/aar maven=$DIST/maven/dev/coretap/coretap/$VERSION/coretap-$VERSION
  new_folder "$aar"
  copy_libraries "$aar/jni"
  cp "$DIST/host/coretap.jar" "$aar/classes.jar"
  cp android/aar/proguard.txt "$aar"
  : >"$aar/R.txt"
  sed "s/@MIN_SDK@/$MIN_SDK/" android/aar/AndroidManifest.xml >"$aar/AndroidManifest.xml"
  sed "s/@VERSION@/$VERSION/" android/aar/coretap.pom >"$STAGE/coretap.pom"
  jar cfM "$STAGE/coretap.aar" -C "$aar" .
  jar cf "$STAGE/sources.jar" -C android/java .
  publish "$STAGE/coretap.aar" "$DIST/coretap.aar"
  publish "$STAGE/coretap.pom" "$DIST/coretap.pom"
  {
    publish "$STAGE/coretap.aar" "$maven.aar"
    publish "$STAGE/coretap.pom" "$maven.pom"
    publish "$STAGE/sources.jar" "$maven-sources.jar"
  } >/dev/null
}

# Sets android_jar, resources and dexer, and puts aapt2, zipalign and apksigner on PATH: the SDK's, or else Debian's.
find_apk_tools() {
  local build_tools platform
  build_tools=$(newest_in_sdk build-tools) platform=$(newest_in_sdk platforms)
  if [[ -n $build_tools && -n $platform ]]; then
    PATH=$build_tools:$PATH android_jar=$platform/android.jar resources=$platform/android.jar
    dexer=(d8 --release --min-api "$MIN_SDK" --lib "$android_jar" --output "$1")
  elif have apt-get; then
    locked fetch_debian_apk_tools
    android_jar=$TOOLS/apk/usr/share/java/com.android.android-23.jar
    resources=/usr/share/android-framework-res/framework-res.apk
    dexer=(java -cp "$TOOLS/apk/usr/share/java/com.android.dx.jar" com.android.dx.command.Main)
    dexer+=(--dex "--min-sdk-version=$MIN_SDK" "--output=$1/classes.dex")
  else
    die "cannot build the sample app: install the Android SDK's build tools and a platform, and set ANDROID_HOME"
  fi
}

# Debian 12 has neither a dexer nor Android's classes, so those of Debian 11 are unpacked aside.
fetch_debian_apk_tools() {
  # shellcheck source=tests/tools/debian.sh
  source "$ROOT/tests/tools/debian.sh"
  install_missing aapt android-framework-res apksigner zipalign
  [[ -e $TOOLS/apk/ready ]] && return
  new_folder "$TOOLS/apk"
  private_apt_init "$TOOLS/apk/apt" "$(dpkg --print-architecture)" bullseye
  unpack_alone "$TOOLS/apk/apt" "$TOOLS/apk" dalvik-exchange libandroid-23-java
  rm -rf "$TOOLS/apk/apt"
  touch "$TOOLS/apk/ready"
}

# The key is made once and kept, since a phone refuses an update under another.
make_sample_key() {
  [[ -e $1 ]] || keytool -genkeypair -keystore "$1" -storepass android -alias sample -keyalg RSA -keysize 2048 \
    -dname 'CN=coretap sample' -validity 10000
}

# From the AAR's own classes and libraries.
build_sample() {
  local sample=$STAGE/sample key=$TOOLS/sample.p12 android_jar resources dexer
  new_folder "$sample" && mkdir "$sample"/{classes,contents}
  find_apk_tools "$sample/contents"
  "${JAVAC[@]}" -cp "$android_jar:$STAGE/aar/classes.jar" -d "$sample/classes" android/sample/dev/coretap/sample/*.java
  jar cf "$sample/classes.jar" -C "$sample/classes" .
  "${dexer[@]}" "$sample/classes.jar" "$STAGE/aar/classes.jar"
  cp -R "$STAGE/aar/jni" "$sample/contents/lib"
  aapt2 link -I "$resources" --manifest android/sample/AndroidManifest.xml --min-sdk-version "$MIN_SDK" \
    --target-sdk-version "$TARGET_SDK" --version-code 1 --version-name "$VERSION" -o "$sample/raw.apk"
  # Android maps the libraries straight from the APK, so they are stored, and on a 16 KiB boundary.
  (cd "$sample/contents" && jar uf0M ../raw.apk classes.dex lib/*/libcoretap.so)
  zipalign -f 16384 "$sample/raw.apk" "$sample/aligned.apk"
  locked make_sample_key "$key"
  apksigner sign --ks "$key" --ks-pass pass:android --v1-signing-enabled false --out "$sample/signed.apk" \
    "$sample/aligned.apk"
  publish "$sample/signed.apk" "$DIST/coretap-sample.apk"
}
