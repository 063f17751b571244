"use strict";(self.rspackChunkcudadoc=self.rspackChunkcudadoc||[]).push([[1],{20(e,t,r){var o=r(21),n=r.n(o),a=r(22),i=(r.n(a))()(n());i.push([e.id,`/* The marks differ in pattern as well as in colour. */
.cm-editor .cm-line.cudadoc-line-fails {
  background: rgb(229 57 53 / 16%);
  box-shadow: inset 3px 0 0 rgb(229 57 53);
}

.cm-editor .cm-line.cudadoc-line-warns {
  background: rgb(232 160 20 / 16%);
  box-shadow: inset 3px 0 0 rgb(232 160 20);
}

.cm-editor .cm-line.cudadoc-line-origin {
  background:
    repeating-linear-gradient(rgb(232 160 20) 0 3px, transparent 3px 5px) left / 3px 100% no-repeat,
    rgb(232 160 20 / 16%);
}

.cm-editor .cm-line.cudadoc-line-changed {
  background: rgb(56 160 80 / 20%);
  box-shadow: inset 3px 0 0 rgb(56 160 80);
}

.cudadoc-fix-button {
  background: rgb(25 118 210);
  border: none;
  border-radius: 3px;
  color: white;
  cursor: pointer;
  font: inherit;
  margin: 2px 0 2px 8px;
  padding: 3px 12px;
  white-space: nowrap;
}

.cudadoc-fix-button:hover {
  background: rgb(21 101 192);
}

/* A fix that can be applied need not be copied. */
.jp-OutputArea:has(.cudadoc-fix-button) .cudadoc-copy-passed {
  display: none;
}

/* Without this extension a location leads nowhere, so only here does it look like a link. */
.jp-Notebook .cudadoc-location {
  color: var(--jp-content-link-color);
  cursor: pointer;
  opacity: 1 !important;

  /* An underline would hide the underscores of a name such as __getitem__. */
  background: rgb(66 133 214 / 12%);
  border-radius: 3px;
  padding: 1px 4px;
}

.jp-Notebook .cudadoc-location:hover {
  background: rgb(66 133 214 / 26%);
}

/* The GPU's assertion lines and the traceback would push the report off the screen. They scroll instead. */
.jp-OutputArea-child:has(~ .jp-OutputArea-child .cudadoc-report) > [data-mime-type='application/vnd.jupyter.stderr'] > pre {
  max-height: 6lh;
  overflow-y: auto;
}

/* The controls die with their kernel. The report above them stays, and needs no "Loading widget..." or
   "model not found" beneath it. */
.jp-OutputArea-child:has(.cudadoc-controls.jupyter-widgets-disconnected) {
  display: none;
}

/* A report from a kernel carries this rule itself, for pages without the extension. Older reports do not. */
.jp-OutputArea-child:has(.cudadoc-report) ~ .jp-OutputArea-child > .lm-Panel.jp-OutputArea-output:not(:has(*)) {
  display: none;
}

.cudadoc-status-item {
  background: none;
  border: none;
  color: var(--jp-ui-font-color1);
  cursor: pointer;
  font: var(--jp-ui-font-size1) var(--jp-ui-font-family);
  padding: 0 6px;
  white-space: nowrap;
}

.cudadoc-status-item[data-status='lost'] {
  background: rgb(198 40 40);
  color: white;
  font-weight: bold;
}

.cudadoc-output {
  margin: 0;
  overflow-wrap: anywhere;
  white-space: pre-wrap;
}
`,""]),r.d(t,{},{A:i})},22(e){e.exports=function(e){var t=[];return t.toString=function(){return this.map(function(t){var r="",o=void 0!==t[5];return t[4]&&(r+="@supports (".concat(t[4],") {")),t[2]&&(r+="@media ".concat(t[2]," {")),o&&(r+="@layer".concat(t[5].length>0?" ".concat(t[5]):""," {")),r+=e(t),o&&(r+="}"),t[2]&&(r+="}"),t[4]&&(r+="}"),r}).join("")},t.i=function(e,r,o,n,a){"string"==typeof e&&(e=[[null,e,void 0]]);var i={};if(o)for(var c=0;c<this.length;c++){var s=this[c][0];null!=s&&(i[s]=!0)}for(var d=0;d<e.length;d++){var u=[].concat(e[d]);o&&i[u[0]]||(void 0!==a&&(void 0===u[5]||(u[1]="@layer".concat(u[5].length>0?" ".concat(u[5]):""," {").concat(u[1],"}")),u[5]=a),r&&(u[2]&&(u[1]="@media ".concat(u[2]," {").concat(u[1],"}")),u[2]=r),n&&(u[4]?(u[1]="@supports (".concat(u[4],") {").concat(u[1],"}"),u[4]=n):u[4]="".concat(n)),t.push(u))}},t}},21(e){e.exports=function(e){return e[1]}},13(e,t,r){r.r(t);var o=r(14),n=r.n(o),a=r(15),i=r.n(a),c=r(16),s=r.n(c),d=r(17),u=r.n(d),p=r(18),l=r.n(p),h=r(19),f=r.n(h),m=r(20),b={};b.styleTagTransform=f(),b.setAttributes=u(),b.insert=s().bind(null,"head"),b.domAPI=i(),b.insertStyleElement=l(),n()(m.A,b);let g=m.A&&m.A.locals?m.A.locals:void 0;r.d(t,{},{default:g})},14(e){var t=[];function r(e){for(var r=-1,o=0;o<t.length;o++)if(t[o].identifier===e){r=o;break}return r}function o(e,o){for(var n={},a=[],i=0;i<e.length;i++){var c=e[i],s=o.base?c[0]+o.base:c[0],d=n[s]||0,u="".concat(s," ").concat(d);n[s]=d+1;var p=r(u),l={css:c[1],media:c[2],sourceMap:c[3],supports:c[4],layer:c[5]};if(-1!==p)t[p].references++,t[p].updater(l);else{var h=function(e,t){var r=t.domAPI(t);return r.update(e),function(t){t?(t.css!==e.css||t.media!==e.media||t.sourceMap!==e.sourceMap||t.supports!==e.supports||t.layer!==e.layer)&&r.update(e=t):r.remove()}}(l,o);o.byIndex=i,t.splice(i,0,{identifier:u,updater:h,references:1})}a.push(u)}return a}e.exports=function(e,n){var a=o(e=e||[],n=n||{});return function(e){e=e||[];for(var i=0;i<a.length;i++){var c=r(a[i]);t[c].references--}for(var s=o(e,n),d=0;d<a.length;d++){var u=r(a[d]);0===t[u].references&&(t[u].updater(),t.splice(u,1))}a=s}}},16(e){var t={};e.exports=function(e,r){var o=function(e){if(void 0===t[e]){var r=document.querySelector(e);if(window.HTMLIFrameElement&&r instanceof window.HTMLIFrameElement)try{r=r.contentDocument.head}catch(e){r=null}t[e]=r}return t[e]}(e);if(!o)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");o.appendChild(r)}},18(e){e.exports=function(e){var t=document.createElement("style");return e.setAttributes(t,e.attributes),e.insert(t,e.options),t}},17(e,t,r){e.exports=function(e){var t=r.nc;t&&e.setAttribute("nonce",t)}},15(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var t=e.insertStyleElement(e);return{update:function(r){var o,n,a;o="",r.supports&&(o+="@supports (".concat(r.supports,") {")),r.media&&(o+="@media ".concat(r.media," {")),(n=void 0!==r.layer)&&(o+="@layer".concat(r.layer.length>0?" ".concat(r.layer):""," {")),o+=r.css,n&&(o+="}"),r.media&&(o+="}"),r.supports&&(o+="}"),(a=r.sourceMap)&&"u">typeof btoa&&(o+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),e.styleTagTransform(o,t,e.options)},remove:function(){var e;null===(e=t).parentNode||e.parentNode.removeChild(e)}}}},19(e){e.exports=function(e,t){if(t.styleSheet)t.styleSheet.cssText=e;else{for(;t.firstChild;)t.removeChild(t.firstChild);t.appendChild(document.createTextNode(e))}}}}]);